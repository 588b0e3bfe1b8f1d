//! The templates that let Prometheus scrape the operator: a ServiceMonitor, and the binding for its account.

use serde_json::{Value, json};

use super::{Chart, template::Action};
use crate::manifests::{
    objects::{OPERATOR_LABEL, text},
    roles::SCRAPERS_SUFFIX,
};

/// Where a pod, here that of Prometheus, finds the token of its own account.
const TOKEN_FILE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";
const ENDPOINT: &str = "/spec/endpoints/0";

impl Chart<'_> {
    /// `service` is the metrics' Service.
    pub(super) fn add_service_monitor(&mut self, service: &Value) {
        let (deploy, inputs) = (&self.manifests.deploy, &self.manifests.chart);
        let mut comment = "A ServiceMonitor for the Prometheus operator. Its labels must be those that your Prometheus selects.".to_owned();
        let mut default = json!({"enabled": false, "labels": {}, "interval": ""});
        let scheme = if inputs.metrics_have_tls { "https" } else { "http" };
        let mut endpoint = json!({"port": "metrics", "path": "/metrics", "scheme": scheme});
        let mut server_name = None;
        if let Some(secret) = &inputs.metrics_secret {
            comment += &format!("\nIt trusts ca.crt of the Secret {secret}, unless tlsConfig is set.");
            endpoint["tlsConfig"] = json!({"ca": {"secret": {"name": secret, "key": "ca.crt"}}});
            server_name =
                Some(format!("\"{}.{{{{ .Release.Namespace }}}}.svc\"", text(&service["metadata"]["name"])));
        } else if inputs.metrics_have_tls {
            comment += "\nEach pod makes its own certificate, which is not verified unless tlsConfig is set.";
            endpoint["tlsConfig"] = json!({"insecureSkipVerify": true});
        }

        let mut template = self.template(json!({
            "apiVersion": "monitoring.coreos.com/v1",
            "kind": "ServiceMonitor",
            "metadata": {"name": deploy.name, "namespace": deploy.namespace},
            // Of the operator's Services, only one has a port with the endpoint's name.
            "spec": {"selector": {"matchLabels": {}}, "endpoints": [endpoint]},
        }));
        let value = |name: &str| format!(".Values.serviceMonitor.{name}");
        let label = format!("\"{{{{ include `{}.operatorLabel` . }}}}\"", deploy.name);
        template.set("/spec/selector/matchLabels", OPERATOR_LABEL, Action::Replace(label));
        template.set("/metadata", "labels", Action::Extend(value("labels")));
        template.set(ENDPOINT, "interval", Action::Optional(value("interval")));
        if let Some(name) = server_name {
            template.set(&format!("{ENDPOINT}/tlsConfig"), "serverName", Action::Replace(name));
        }
        if inputs.metrics_have_tls {
            template.set(ENDPOINT, "tlsConfig", Action::Prefer(value("tlsConfig")));
            default["tlsConfig"] = json!({});
        }
        if inputs.authorizes_scrapes {
            let file = format!("and (not {}) `{TOKEN_FILE}`", value("authorization"));
            template.set(ENDPOINT, "bearerTokenFile", Action::Optional(file));
            template.set(ENDPOINT, "authorization", Action::Optional(value("authorization")));
            default["authorization"] = json!({});
            comment += "\nPrometheus sends the token of its own account, unless authorization names a Secret with another.";
        }
        self.values.add(&comment, "serviceMonitor", default);
        self.add(&template, Some(&value("enabled")));
    }

    pub(super) fn add_scrapers_binding(&mut self) {
        let name = self.manifests.deploy.full_name() + SCRAPERS_SUFFIX;
        let mut template = self.template(json!({
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRoleBinding",
            "metadata": {"name": name},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name},
        }));
        template.set("", "subjects", Action::Optional(".Values.metricsReaders".to_owned()));
        let comment =
            "Who may read the metrics, each as {kind: ServiceAccount, namespace: NAMESPACE, name: NAME}.";
        self.values.add(comment, "metricsReaders", json!([]));
        self.add(&template, Some(".Values.metricsReaders"));
    }
}

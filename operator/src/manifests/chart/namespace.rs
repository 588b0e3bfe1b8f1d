//! Finds each place where an object names the operator's namespace, and puts the release's namespace there.
//!
//! A string that only happens to equal the namespace stays, so each rule here looks at the string's place too.

use std::collections::BTreeMap;

use remuda_rest::__private::is_dns_subdomain;
use serde_json::Value;

use super::template::{Action, Template, child, escape};
use crate::manifests::{
    Manifests,
    objects::{OPERATOR_LABEL, id, text},
};

const RELEASE: &str = "{{ .Release.Namespace }}";

/// Makes templates that follow the release, and notes how the operator's container learns its namespace.
pub(super) struct Relocation<'a> {
    manifests: &'a Manifests,
    /// Whether an argument or a variable gives the namespace itself.
    passes_namespace: bool,
    /// The `NAME` of each argument or variable that gives `NAMESPACE/NAME`.
    passed_names: Vec<String>,
}

impl<'a> Relocation<'a> {
    pub fn new(manifests: &'a Manifests) -> Self {
        Self { manifests, passes_namespace: false, passed_names: Vec::new() }
    }

    fn namespace(&self) -> &'a str {
        &self.manifests.deploy.namespace
    }

    pub fn template(&mut self, object: &Value) -> Template {
        let mut actions = BTreeMap::new();
        self.visit(object, "", &Value::Null, &mut actions);
        let (_, kind, namespace, name) = id(object);
        if let Some(other) = namespace.filter(|namespace| *namespace != self.namespace())
            && name == self.manifests.deploy.full_name()
        {
            // In a release in that other namespace, its Role must not have the name of the operator's own.
            let suffix = format!("{{{{ if eq .Release.Namespace `{other}` }}}}:{other}{{{{ end }}}}");
            let renamed = format!("\"{RELEASE}.{}{suffix}\"", self.manifests.deploy.name);
            let is_bound_to_role = kind == "RoleBinding" && object["roleRef"]["kind"] == "Role";
            for pointer in ["/metadata/name"].into_iter().chain(is_bound_to_role.then_some("/roleRef/name")) {
                actions.insert(pointer.to_owned(), Action::Replace(renamed.clone()));
            }
        }
        Template { object: object.clone(), actions }
    }

    /// `parent` is the nearest map around `value`.
    fn visit(
        &mut self,
        value: &Value,
        pointer: &str,
        parent: &Value,
        actions: &mut BTreeMap<String, Action>,
    ) {
        match value {
            // A CRD's schema describes the users' objects.
            _ if pointer == "/spec/versions" => {}
            Value::Object(fields) => {
                self.passes_namespace |=
                    pointer.contains("/env/") && value["fieldPath"] == "metadata.namespace";
                fields
                    .iter()
                    .for_each(|(key, field)| self.visit(field, &child(pointer, key), value, actions));
            }
            Value::Array(items) => {
                for (at, item) in items.iter().enumerate() {
                    self.visit(item, &format!("{pointer}/{at}"), parent, actions);
                }
            }
            Value::String(found) => {
                let relocated = self.relocate(found, pointer, parent).or_else(|| self.service_address(found));
                actions.extend(
                    relocated.map(|inner| (pointer.to_owned(), Action::Replace(format!("\"{inner}\"")))),
                );
            }
            _ => {}
        }
    }

    /// What stands between the quotes in place of `found`, if that names the namespace.
    fn relocate(&mut self, found: &str, pointer: &str, parent: &Value) -> Option<String> {
        let deploy = &self.manifests.deploy;
        let path: Vec<_> = pointer.split('/').skip(1).collect();
        let has =
            |resource: &str| parent["resources"].as_array().is_some_and(|all| all.contains(&resource.into()));
        let is_role_name = found
            .strip_prefix(&deploy.full_name())
            .is_some_and(|rest| rest.is_empty() || rest.starts_with(':'));
        let is_namespace = found == self.namespace();
        let starts_with_namespace = match path[..] {
            ["metadata", "labels", _] if pointer == child("/metadata/labels", OPERATOR_LABEL) => {
                return Some(format!("{{{{ include `{}.operatorLabel` . }}}}", deploy.name));
            }
            ["data" | "stringData", ..] => false,
            [.., "containers" | "initContainers", _, "args", at] => {
                let previous =
                    at.parse::<usize>().ok()?.checked_sub(1).map_or("", |at| text(&parent["args"][at]));
                return match found.split_once('=').filter(|_| found.starts_with('-')) {
                    Some((flag, value)) => Some(format!("{}={}", escape(flag), self.setting(flag, value)?)),
                    None if previous.starts_with('-') && !previous.contains('=') => {
                        self.setting(previous, found)
                    }
                    None => self.setting("", found),
                };
            }
            [.., "env", _, "value"] => return self.setting(text(&parent["name"]), found),
            ["metadata" | "roleRef", "name"] => is_role_name,
            // Remuda identifies a cluster by `kube-system`, wherever the operator runs.
            ["rules", _, "resourceNames", _] if has("namespaces") => is_namespace && found != "kube-system",
            ["rules", _, "resourceNames", _] => is_role_name && (has("clusterroles") || has("roles")),
            // Such as cert-manager's `inject-ca-from`.
            ["metadata", "annotations", _] => found.split_once('/').is_some_and(|(namespace, name)| {
                namespace == self.namespace() && self.own_objects().any(|(_, own)| own == name)
            }),
            [.., "matchLabels", "kubernetes.io~1metadata.name"] => is_namespace,
            [.., "labels" | "annotations" | "matchLabels" | "nodeSelector" | "selector", _] => false,
            // An object's metadata, or a reference to an object.
            [.., "namespace"] => is_namespace && parent["name"].is_string(),
            _ => false,
        };
        let rest = found.strip_prefix(self.namespace()).filter(|_| starts_with_namespace)?;
        Some(format!("{RELEASE}{}", escape(rest)))
    }

    /// The value of the flag or the environment variable `name`, if it names the namespace.
    fn setting(&mut self, name: &str, value: &str) -> Option<String> {
        let name = name.to_ascii_lowercase();
        let last_word = name.rsplit(['-', '_']).next().unwrap_or_default();
        if ["namespace", "namespaces", "ns", "n"].contains(&last_word)
            && value.split(',').any(|one| one == self.namespace())
        {
            self.passes_namespace = true;
            let each = value
                .split(',')
                .map(|one| if one == self.namespace() { RELEASE.to_owned() } else { escape(one) });
            return Some(each.collect::<Vec<_>>().join(","));
        }
        let rest =
            value.strip_prefix(self.namespace())?.strip_prefix('/').filter(|_| !name.contains("image"))?;
        let object = rest
            .split_once(':')
            .filter(|(_, port)| port.parse::<u16>().is_ok())
            .map_or(rest, |parts| parts.0);
        is_dns_subdomain(object).then(|| {
            self.passed_names.push(object.to_owned());
            format!("{RELEASE}/{rest}")
        })
    }

    /// `found` with the release's namespace in `NAME.NAMESPACE.svc`, if it holds that name of one of the chart's Services.
    fn service_address(&self, found: &str) -> Option<String> {
        self.own_objects().filter(|(kind, _)| *kind == "Service").find_map(|(_, name)| {
            let (before, after) = found.split_once(&format!("{name}.{}.svc", self.namespace()))?;
            let is_whole = !before.ends_with(|c: char| c.is_ascii_alphanumeric() || c == '-');
            is_whole.then(|| format!("{}{}.{RELEASE}.svc{}", escape(before), escape(name), escape(after)))
        })
    }

    /// The kind and the name of each object in the operator's namespace.
    fn own_objects(&self) -> impl Iterator<Item = (&str, &str)> {
        let own = self.manifests.objects.iter().map(id).filter(|id| id.2 == Some(self.namespace()));
        own.map(|(_, kind, _, name)| (kind, name))
    }

    /// Fails if the program would go on using the namespace that the chart was written for. It must be called after the
    /// template of the operator's Deployment, and before any other.
    pub fn check_arguments(&mut self) -> Result<(), String> {
        let namespace = self.namespace();
        for (resource, name) in &self.manifests.chart.own_objects {
            if namespace == "default" && resource == "events" {
                return Err("the Events of cluster-scoped objects go to the namespace default, so a chart cannot tell that \
                    from the operator's own; write the chart for another namespace, and install it wherever you like"
                    .to_owned());
            }
            // Each argument stands for one object, since a Lease, a Secret and a Service often share their name.
            let passed = self.passed_names.iter().position(|passed| Some(passed) == name.as_ref());
            if passed.map(|at| self.passed_names.swap_remove(at)).is_none() && !self.passes_namespace {
                let (used, argument) = match name {
                    Some(name) => (format!("{resource}/{name}"), format!(" or {namespace}/{name}")),
                    None => (resource.clone(), String::new()),
                };
                return Err(format!(
                    "the program uses {used} in the namespace {namespace}, but no argument of its container says so, and a \
                     chart could not install it into another namespace; have the program take --namespace={namespace}{argument} \
                     as an argument, and pass that to `Deploy::args`"
                ));
            }
        }
        Ok(())
    }
}

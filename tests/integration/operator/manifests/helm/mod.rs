//! The chart under real Helm. These tests are ignored, since they need Helm 3 and 4 at the paths in `HELM3` and `HELM4`.

mod life;
mod rendering;

use std::path::Path;

use remuda_operator::Manifests;
use serde_json::Value;
use tempfile::TempDir;
use tokio::process::Command;

use super::objects;

/// One major version of Helm, in a home of its own.
struct Helm {
    major: u32,
    home: TempDir,
}

impl Helm {
    /// Helm with the chart of `manifests` in the folder `chart`, and no cluster.
    fn new(major: u32, manifests: &Manifests) -> Self {
        let helm = Self { major, home: tempfile::tempdir().unwrap() };
        std::fs::write(helm.home.path().join("kubeconfig"), "").unwrap();
        helm.write(manifests);
        helm
    }

    fn both(manifests: &Manifests) -> [Self; 2] {
        [3, 4].map(|major| Self::new(major, manifests))
    }

    fn connect(&self, kubeconfig: &Path) {
        std::fs::copy(kubeconfig, self.home.path().join("kubeconfig")).unwrap();
    }

    fn write(&self, manifests: &Manifests) {
        manifests.write_chart(self.home.path().join("chart"), "0.3.0").unwrap();
    }

    /// The output, or the error's text.
    async fn try_run(&self, args: &str) -> Result<String, String> {
        let variable = format!("HELM{}", self.major);
        let mut command =
            Command::new(std::env::var_os(&variable).unwrap_or_else(|| panic!("set {variable}")));
        let home = self.home.path();
        command.env_clear().env("HOME", home).env("KUBECONFIG", home.join("kubeconfig"));
        command.envs(
            ["HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"].map(|name| (name, home.join(name))),
        );
        let output = command
            .current_dir(home)
            .args(args.split_whitespace())
            .kill_on_drop(true)
            .output()
            .await
            .unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        if output.status.success() { Ok(stdout) } else { Err(stdout + &stderr) }
    }

    async fn run(&self, args: &str) -> String {
        self.try_run(args)
            .await
            .unwrap_or_else(|error| panic!("Helm {} failed at `{args}`: {error}", self.major))
    }

    /// The YAML of a release in `namespace`, which must also pass the linter.
    async fn render(&self, namespace: &str, values: Value) -> String {
        std::fs::write(self.home.path().join("values.json"), values.to_string()).unwrap();
        self.run(&format!("lint chart --strict --namespace {namespace} --values values.json")).await;
        self.run(&format!("template one chart --namespace {namespace} --values values.json")).await
    }

    /// Checks that a release with the default values has the objects of `expected`, but for what must differ.
    async fn assert_renders(&self, namespace: &str, expected: &Manifests) {
        let mut expected = objects(&expected.to_string());
        expected.retain(|object| object["kind"] != "Namespace");
        for crd in expected.iter_mut().filter(|object| object["kind"] == "CustomResourceDefinition") {
            crd["metadata"]["annotations"]["helm.sh/resource-policy"] = "keep".into();
        }
        let mut rendered = objects(&self.render(namespace, serde_json::json!({})).await);
        for objects in [&mut expected, &mut rendered] {
            objects.sort_by_key(|object| format!("{} {}", object["kind"], object["metadata"]));
        }
        rendered.iter().zip(&expected).for_each(|(rendered, expected)| assert_eq!(rendered, expected));
        assert_eq!(rendered.len(), expected.len());
    }
}

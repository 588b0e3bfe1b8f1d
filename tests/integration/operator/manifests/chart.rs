//! What writing a chart does to its folder, and the charts that are refused. `helm` has the tests that need Helm.

use std::{collections::BTreeMap, fs, path::Path};

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Secret},
};
use remuda_generic::prelude::*;
use remuda_operator::{Deploy, Manifests, Operator, Sharding};
use remuda_webhook::{Certificates, Endpoint, WebhookServer, Webhooks};
use serde_json::json;

use super::{elected, listening};
use crate::controllers::from_json;

fn shop() -> Manifests {
    let (operator, deploy) = elected();
    operator.manifests(&deploy).unwrap()
}

fn files(folder: &Path) -> BTreeMap<String, String> {
    let entries = [folder.to_owned(), folder.join("templates")].into_iter().flat_map(fs::read_dir).flatten();
    let paths = entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_file());
    let name = |path: &Path| path.strip_prefix(folder).unwrap().display().to_string();
    paths.map(|path| (name(&path), fs::read_to_string(&path).unwrap())).collect()
}

/// Why no chart is written. The folder must stay as it was.
fn refusal(manifests: &Manifests, folder: &Path, version: &str) -> String {
    let before = files(folder);
    let error = manifests.write_chart(folder, version).unwrap_err().to_string();
    assert_eq!(files(folder), before);
    error
}

#[test]
fn a_second_write_removes_stale_templates_and_keeps_the_users_files() {
    let (first, second) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (folder, fresh) = (first.path(), second.path().join("new/chart"));
    let mut earlier = shop();
    earlier.add(&from_json::<ConfigMap>(json!({"metadata": {"name": "settings"}}))).unwrap();
    earlier.write_chart(folder, "0.1.0").unwrap();
    fs::copy(folder.join("templates/configmap.yaml"), folder.join("templates/mine.yaml")).unwrap();
    shop().write_chart(folder, "0.2.0-rc.1+a").unwrap();
    shop().write_chart(&fresh, "0.2.0-rc.1+a").unwrap();

    let mut written = files(folder);
    assert!(written.remove("templates/mine.yaml").unwrap().contains("settings"));
    assert_eq!(written, files(&fresh));
    assert!(written["Chart.yaml"].contains("appVersion: \"1.10\""));
}

#[test]
fn a_folder_with_anything_else_or_with_changes_is_left_alone() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path();
    fs::write(folder.join("Chart.yaml"), "name: shop\n").unwrap();
    assert!(refusal(&shop(), folder, "1.0.0").contains("not empty"));
    fs::remove_file(folder.join("Chart.yaml")).unwrap();

    shop().write_chart(folder, "1.0.0").unwrap();
    let other = listening().manifests(&Deploy::new("ops", "other").unwrap()).unwrap();
    assert!(refusal(&other, folder, "1.0.0").contains("no chart that was written for other"));
    let mut later = shop();
    later.add(&from_json::<ConfigMap>(json!({"metadata": {"name": "settings"}}))).unwrap();
    for path in ["values.yaml", "templates/configmap.yaml"] {
        fs::write(folder.join(path), "mine: true\n").unwrap();
        assert!(refusal(&later, folder, "2.0.0").contains(&format!("{path} has changes")));
        fs::remove_file(folder.join(path)).unwrap();
    }
    later.write_chart(folder, "2.0.0").unwrap();
    fs::write(folder.join("templates/configmap.yaml"), "mine: true\n").unwrap();
    assert!(refusal(&shop(), folder, "3.0.0").contains("configmap.yaml has changes"));
}

#[test]
fn a_chart_that_could_not_work_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    for version in ["", "1", "v1.0.0", "1.0.01", "1.0.0-", "1.0.0\n"] {
        assert!(refusal(&shop(), folder.path(), version).contains("MAJOR.MINOR.PATCH"), "{version}");
    }
    let deaf = Operator::new(&SharedControllerFactory::builder().offline());
    let deaf = deaf.manifests(&"ops/shop".parse().unwrap()).unwrap();
    assert!(refusal(&deaf, folder.path(), "1.0.0").contains("need the operator to listen"));
    let mut empty = shop();
    empty.remove(|_: &Deployment| true).unwrap();
    assert!(refusal(&empty, folder.path(), "1.0.0").contains("needs the operator's Deployment"));
}

#[test]
fn a_program_whose_arguments_do_not_carry_its_namespace_gets_no_chart() {
    let outcome = |operator: &Operator, args: &str| {
        let manifests =
            operator.manifests(&Deploy::new("ops", "shop").unwrap().args(args.split(' '))).unwrap();
        let written = manifests.write_chart(tempfile::tempdir().unwrap(), "1.0.0");
        written.err().map(|error| {
            error.to_string().split(' ').skip_while(|word| *word != "uses").nth(1).unwrap().to_owned()
        })
    };
    let (operator, _) = elected();
    for args in ["", "--team ops", "--leader-elect ops/other", "--helper-image ops/lock", "--namespace=ops2"]
    {
        assert_eq!(outcome(&operator, args).as_deref(), Some("leases/lock"), "{args}");
    }
    for args in ["--leader-elect=ops/lock", "--namespace ops", "--lease-namespace=ops", "-n ops"] {
        assert_eq!(outcome(&operator, args), None, "{args}");
    }
    assert_eq!(
        outcome(&listening().sharding(Sharding::new("ops", "lock").unwrap()), "--shard ops/lock"),
        None
    );

    // No Role shows this Secret, since the operator may use every Secret.
    let factory = SharedControllerFactory::builder().offline();
    factory.needs(Permission::on::<Secret>([Verb::Get, Verb::List, Verb::Watch, Verb::Create, Verb::Patch]));
    let (endpoint, secret) = (Endpoint::service("ops/w").unwrap(), Certificates::secret("ops/w").unwrap());
    let operator = Operator::new(&factory).listen(":80").unwrap();
    let operator = operator.webhooks(WebhookServer::new(Webhooks::new("o"), endpoint, secret));
    assert_eq!(outcome(&operator, "").as_deref(), Some("secrets/w"));
    assert_eq!(outcome(&operator, "--secret ops/w").as_deref(), Some("services/w"));
    assert_eq!(outcome(&operator, "--secret ops/w --service ops/w:443"), None);

    factory.needs(Permission::on::<ConfigMap>([Verb::List]).in_namespace("ops"));
    assert_eq!(outcome(&operator, "--secret ops/w --service ops/w").as_deref(), Some("configmaps"));
}

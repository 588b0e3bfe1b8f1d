//! State and calls outside the cluster.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use remuda_generic::fault_point;

use super::*;

/// The databases of all runs, by id, each with the namespace that it was made for.
#[derive(Clone, Default)]
struct Provider(Arc<Mutex<BTreeMap<String, String>>>);

impl Provider {
    async fn create(&self, owner: &str) -> Result<String, std::io::Error> {
        let id = format!("db-{}", fastrand::u64(..));
        self.0.lock().insert(id.clone(), owner.to_owned());
        Ok(id)
    }

    fn ids_of(&self, owner: &str) -> Vec<String> {
        self.0.lock().iter().filter(|(_, it)| *it == owner).map(|(id, _)| id.clone()).collect()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Bug {
    None,
    NeverDeletes,
    TrustsItsStatus,
}

/// The correct operator finds its databases by their owner, and not by the id in its status.
fn register(factory: &SharedControllerFactory, provider: &Provider, bug: Bug) -> Outcome {
    let (creating, deleting) = (provider.clone(), provider.clone());
    factory.controller::<Widget>().on_remove("database", async move |key, _| {
        let owner = key.namespace().unwrap();
        deleting.0.lock().retain(|_, it| it != owner || bug == Bug::NeverDeletes);
        Ok(None)
    })?;
    operate(factory, async move |toy| {
        if !toy.note().is_empty() || toy.widget.metadata.deletion_timestamp.is_some() {
            return Ok(());
        }
        let id = match creating.ids_of(&toy.namespace).pop().filter(|_| bug != Bug::TrustsItsStatus) {
            Some(id) => id,
            None => fault_point::write("create database", creating.create(&toy.namespace)).await?,
        };
        toy.set_note(&id).await
    });
    Ok(())
}

async fn explore(provider: &Provider, bug: Bug) -> Exploration<'_> {
    let databases = async |cluster: &Cluster| {
        Ok(provider.ids_of(cluster.namespace()).into_iter().map(|id| (id, "running")))
    };
    let exploration = env().await.explore(move |factory| register(factory, provider, bug), create_and_delete);
    exploration.outside("Database", databases).parallel(8)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_database_that_is_made_twice_is_found_at_its_call() {
    let provider = Provider::default();
    let passed = explore(&provider, Bug::None).await.await.unwrap().passed;
    assert!(passed.iter().any(|point| point.to_string() == "error on call create database #1 in step 1"));

    let report = found(explore(&provider, Bug::TrustsItsStatus).await).await;
    let failed: Vec<_> = report.findings.iter().map(name_of).collect();
    let points =
        ["crash after", "lost answer to"].map(|fault| format!("{fault} call create database #1 in step 1"));
    assert_eq!(failed[..2], points, "{report}");
    assert_eq!(report.findings[0].lines[1], "Database db-*: there are 2, and 1 in the clean run");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_database_that_every_run_leaks_is_found_though_the_runs_share_one_provider() {
    let provider = Provider::default();
    let everything = async |_: &Cluster| Ok(provider.0.lock().clone());
    let explore = async |bug| {
        let provider = &provider;
        let exploration =
            env().await.explore(move |factory| register(factory, provider, bug), create_and_delete);
        exploration.outside("Database", everything).only("fresh create after step 2")
    };
    let report = found(explore(Bug::NeverDeletes).await).await;
    assert_found(&report, &["fresh create after step 2"], "Database db-*: it is left after the delete");
    assert_advises(&report, r#".skip(Check::Delete, "Database")"#);
    assert_eq!(explore(Bug::None).await.await.unwrap().passed.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_snapshot_that_fails_is_a_finding() {
    let broken = async |_: &Cluster| Outcome::<Vec<(String, u8)>>::Err("no route".into());
    let report = found(env().await.explore(|_| (), create).outside("Database", broken)).await;
    assert_eq!(report.findings[0].lines, ["the snapshot of outside state failed at start-up:", "no route"]);
}

//! The group crates, the informer factory and the controller helpers.

mod adapters;
mod enqueue;
mod harvester;
mod informers;
mod kinds;
mod kube_runtime;
mod node_manager;
mod own_crd;
mod packaged;
mod reviews;
mod streams;
mod subresources;
mod write;

use std::time::Duration;

use remuda_generic::SharedControllerFactory;
use remuda_testenv::TestEnv;
use tokio::sync::OnceCell;

const PATIENCE: Duration = Duration::from_secs(30);

/// A server for tests that make Nodes and APIServices or count watches. It has Harvester's kinds, and no garbage
/// collector.
async fn quiet_env() -> &'static TestEnv {
    static ENV: OnceCell<TestEnv> = OnceCell::const_new();
    ENV.get_or_init(async || {
        let env = TestEnv::start().await.unwrap();
        env.install_crds(remuda_node_harvesterhci_v1beta1::crds()).await.unwrap();
        env
    })
    .await
}

fn factory_on(env: &TestEnv) -> SharedControllerFactory {
    SharedControllerFactory::new(env.client().unwrap())
}

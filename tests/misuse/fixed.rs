//! The fixes that the guide gives for `first_handler.rs`. These get no error.

use std::sync::{Arc, Mutex};

use remuda_apps_v1::{DeploymentController, prelude::*};

fn an_error_with_into(deployments: &DeploymentController) {
    deployments.on_change("a", async |_, _| Err(std::io::Error::other("full").into()));
}

fn with_move(deployments: &DeploymentController) {
    let cache = deployments.cache();
    deployments.on_change("a", async move |_, _| Ok(cache.get("shop", "web")?));
}

fn a_clone_of_the_controller(deployments: DeploymentController) {
    deployments
        .clone()
        .on_change("a", async move |_, _| Ok(Some(deployments.get("shop", "web").await?.into())));
}

fn shared_state_locked_within_a_block(deployments: &DeploymentController, count: Arc<Mutex<u32>>) {
    deployments.on_change("a", async move |_, _| {
        {
            let mut count = count.lock().unwrap();
            *count += 1;
        }
        tokio::task::yield_now().await;
        Ok(None)
    });
}

fn options_and_a_copy(deployments: &DeploymentController) {
    deployments.on_change("a", async |_, deployment| {
        let Some(deployment) = deployment else { return Ok(None) };
        println!("{:?}", deployment.spec.as_ref().ok_or("it has no spec")?);
        let mut deployment = Arc::unwrap_or_clone(deployment);
        deployment.spec = None;
        Ok(None)
    });
}

//! The mistakes of a first handler. The guide quotes each error, and `fixed.rs` has each fix.

use std::sync::{Arc, Mutex};

use remuda_apps_v1::{DeploymentController, prelude::*};

fn an_error_without_into(deployments: &DeploymentController) {
    // expect: expected `HandlerError`, found
    deployments.on_change("a", async |_, _| Err(std::io::Error::other("full")));
}

fn an_error_returned_early_without_into(deployments: &DeploymentController) {
    // expect: expected `HandlerError`, found
    deployments.on_change("a", async |_, _| {
        if let Err(error) = std::fs::read("a") {
            return Err(error);
        }
        Ok(None)
    });
}

fn unit_for_none(deployments: &DeploymentController) {
    // expect: found `()`
    deployments.on_change("a", async |_, _| Ok(()));
}

fn no_async(deployments: &DeploymentController) {
    // expect: is not a future
    deployments.on_change("a", |_, _| Ok(None));
}

fn no_move(deployments: &DeploymentController) {
    let cache = deployments.cache();
    // expect: does not live long enough
    deployments.on_change("a", async |_, _| Ok(cache.get("shop", "web")?));
}

fn the_controller_moved_into_its_own_handler(deployments: DeploymentController) {
    // expect: because it is borrowed
    deployments.on_change("a", async move |_, _| Ok(Some(deployments.get("shop", "web").await?.into())));
}

fn a_guard_across_an_await(deployments: &DeploymentController, count: Arc<Mutex<u32>>) {
    // expect: future cannot be sent between threads safely
    deployments.on_change("a", async move |_, _| {
        let mut count = count.lock().unwrap();
        tokio::task::yield_now().await;
        *count += 1;
        Ok(None)
    });
}

fn state_that_is_not_clone(deployments: &DeploymentController, count: Mutex<u32>) {
    // expect: the trait `Clone` is not implemented
    deployments.on_change("a", async move |_, _| {
        *count.lock().unwrap() += 1;
        Ok(None)
    });
}

fn a_question_mark_on_an_option(deployments: &DeploymentController) {
    // expect: can only be used on `Result`s, not `Option`s
    deployments.on_change("a", async |_, deployment| Ok(Some(deployment?)));
}

fn a_field_of_the_option(deployments: &DeploymentController) {
    deployments.on_change("a", async |_, deployment| {
        // expect: no field `spec` on type
        println!("{:?}", deployment.spec);
        Ok(None)
    });
}

fn editing_the_cached_object(deployments: &DeploymentController) {
    deployments.on_change("a", async |_, deployment| {
        let Some(mut deployment) = deployment else { return Ok(None) };
        // expect: cannot assign to data in an `Arc`
        deployment.spec = None;
        Ok(None)
    });
}

mod no_prelude {
    fn register(deployments: &remuda_apps_v1::DeploymentController) {
        // expect: no method named `on_change`
        deployments.on_change("a", async |_, _| Ok(None));
    }
}

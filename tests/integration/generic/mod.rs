//! Clients, caches and controllers on a healthy server.

mod cache;
mod chain;
mod child_watches;
mod client;
mod dependencies;
mod errors;
mod everyday;
mod factory;
mod finalizers;
mod generating;
mod options;
mod related;
mod removal;
mod remove;
mod scope;
mod status;
mod unheard;
mod workers;

use std::time::Duration;

use remuda_generic::prelude::*;

use crate::controllers::{Running, start};

/// Like [`start`], but no handler runs until every cache is filled, even one whose first list is slow.
async fn start_filled(factory: &SharedControllerFactory) -> Running {
    factory.start().await;
    factory.wait_for_cache_sync(Duration::from_secs(30)).await.unwrap();
    start(factory).await
}

//! Controllers against slow and broken networks, restored servers, other writers, and their own mistakes.

mod certificates;
mod chaos;
mod connections;
mod credentials;
mod departures;
mod fields;
mod gateways;
mod loops;
mod own_writes;
mod proxies;
mod resuming;
mod secrets;
mod shutdown;
mod startup;
pub mod tls_gateway;
mod warnings;
mod watches;

use std::time::Duration;

use futures::StreamExt;
use remuda_generic::{Event, EventStream, FactoryBuilder, prelude::*};
use remuda_testenv::{Fault, FaultProxy, Match};

use crate::{
    controllers::{builder, outsider, until},
    support::env,
    toys::{self, Widget},
};

/// A factory behind a proxy, and clients that go round it.
struct Rig {
    ns: String,
    proxy: FaultProxy,
    factory: SharedControllerFactory,
    outsider: SharedControllerFactory,
}

impl Rig {
    async fn new() -> Self {
        Self::with(|builder| builder).await
    }

    async fn with(configure: impl FnOnce(FactoryBuilder) -> FactoryBuilder) -> Self {
        let (ns, proxy) = (toys::namespace().await, FaultProxy::start(env().await.config()).await.unwrap());
        let factory = configure(builder(&ns)).connect(proxy.config()).await.unwrap();
        Self { ns, proxy, factory, outsider: outsider().await }
    }

    /// Cuts the watch, calls `meanwhile`, and waits until a new list is being watched from.
    async fn while_disconnected(&self, meanwhile: impl Future<Output = ()>) {
        let lists = self.proxy.count(Match::list());
        let down = self.proxy.inject(Match::any(), Fault::Cut);
        until("an attempt to list", async || self.proxy.count(Match::list()) > lists).await;
        meanwhile.await;
        let expired = self.proxy.inject(Match::watch().times(1), status(410));
        down.remove();
        until("the version to expire", async || expired.hits() == 1).await;
        self.factory.wait_for_cache_sync(Duration::from_secs(30)).await.unwrap();
    }
}

/// Leaves out the requests for one object by which a resumed watch checks for a restore.
fn full_lists() -> Match {
    Match::list().query_contains("limit=500")
}

fn status(code: u16) -> Fault {
    Fault::Status { code, retry_after: None }
}

/// The next events, as `+name=size`, `~name=size` and `-name=size`.
async fn next_events(events: &mut EventStream<Widget>, count: usize) -> Vec<String> {
    let describe = |event: Event<Widget>| {
        let sign = match event {
            Event::Added(_) => '+',
            Event::Updated { .. } => '~',
            Event::Deleted(_) => '-',
        };
        format!("{sign}{}={}", event.object().name_any(), event.object().spec.size)
    };
    tokio::time::timeout(Duration::from_secs(30), events.take(count).map(describe).collect()).await.unwrap()
}

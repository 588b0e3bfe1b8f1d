//! Answers with as many `Warning` headers as the API server sends.

use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use remuda_generic::prelude::*;
use remuda_rest::{ResourceType, Rest};
use remuda_webhook::{Change, Rule, Webhooks};

use crate::{
    controllers::{config_map, factory, namespace},
    support::env,
};

/// The server stops adding warnings once they hold this many characters.
const MOST_WARNINGS: usize = 4096;

#[tokio::test(flavor = "multi_thread")]
async fn a_write_succeeds_with_the_most_warnings_that_the_server_sends() {
    let ns = namespace().await;
    let here = Selector::from_labels([("kubernetes.io/metadata.name", &ns)]).unwrap();
    let warn = async |change: Change<ConfigMap>| {
        // The server drops a warning that it has sent already.
        ('\u{4e00}'..).take(MOST_WARNINGS).for_each(|letter| change.warn(letter));
        Ok(())
    };
    let webhooks = Webhooks::new(&ns).validate_on(Rule::new().namespace_labels(here), warn);
    let running = env().await.run_webhooks(&factory(&ns).await, webhooks, []).await.unwrap();

    // A read timeout turns HTTP/2 off.
    for (name, read_timeout) in [("http2", None), ("http1", Some(Duration::from_secs(600)))] {
        let mut config = env().await.config();
        config.read_timeout = read_timeout;
        let rest = Rest::connect(config).await.unwrap();
        let key = Key::namespaced(&ns, name);
        let object = config_map(&ns, name, "");
        let created = rest.create(&ResourceType::of::<ConfigMap>(), &key, &object, &Default::default()).await;
        assert_eq!(created.unwrap().warnings().len(), MOST_WARNINGS, "{name}");
    }
    running.stop().await.unwrap();
}

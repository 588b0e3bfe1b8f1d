//! One pod of the operator's Deployment, as a process.

use std::net::SocketAddr;

use remuda_testenv::User;
use serde_json::Value;

use super::wait_for;
use crate::{operator::fetch, program::Program, webhook::replicas::KubeProxy};

pub struct Replica {
    pub program: Program,
    /// The manifests of its release.
    pub manifests: Vec<Value>,
    webhooks: Option<SocketAddr>,
}

impl Replica {
    /// Runs the container's arguments on loopback, and adds it to the Service once it is ready.
    pub async fn start(manifests: &[Value], account: &User, service: &KubeProxy) -> Self {
        let deployment = manifests.iter().find(|object| object["kind"] == "Deployment").unwrap();
        let args = deployment["spec"]["template"]["spec"]["containers"][0]["args"].as_array().unwrap();
        let args = args.iter().map(|arg| arg.as_str().unwrap());
        let args = args.map(|arg| if arg.starts_with(':') { "127.0.0.1:0" } else { arg });
        let mut program =
            Program::start(account.kubeconfig(), &["website"].into_iter().chain(args).collect::<Vec<_>>());
        let log = program.stderr.clone();
        let address = |of: &str| log.all().iter().find_map(|line| line.split_once(of)?.1.parse().ok());
        wait_for("a replica to be ready", async || {
            assert!(!program.has_exited(), "{log:#?}");
            match address("/readyz on ") {
                Some(probes) => fetch(probes, "/readyz").await.0 == 200,
                None => false,
            }
        })
        .await;
        let webhooks = address("serving webhooks on ");
        webhooks.into_iter().for_each(|address| service.add(address));
        Self { program, manifests: manifests.to_vec(), webhooks }
    }

    /// Takes it out of the Service, and sends it a signal.
    pub async fn stop(&self, signal: &str, service: &KubeProxy) {
        self.webhooks.into_iter().for_each(|address| service.remove(address));
        self.program.signal(signal).await;
    }

    /// Waits for the exit that follows SIGTERM.
    pub async fn ends_cleanly(mut self) {
        assert_eq!(self.program.exit().await.code(), Some(0), "{:#?}", self.program.stderr);
    }
}

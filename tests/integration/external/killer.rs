//! Kills an operator just before or after one of its calls to the provider, or one of its writes to the API server.

use std::{future::pending, sync::Arc};

use http::{Method, Request};
use kube::client::Body;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

/// Such as ("before create", 1): the second time that a create is about to begin.
pub type Point = (String, usize);

/// For one life of an operator.
#[derive(Clone, Default)]
pub struct Killer {
    pub target: Option<Point>,
    pub passed: Arc<Mutex<Vec<Point>>>,
    pub killed: CancellationToken,
}

impl Killer {
    pub fn at(target: Option<Point>) -> Self {
        Self { target, ..Self::default() }
    }

    pub async fn around<T>(&self, step: &str, work: impl Future<Output = T>) -> T {
        self.pass(format!("before {step}")).await;
        let result = work.await;
        self.pass(format!("after {step}")).await;
        result
    }

    /// From the kill on, no step of the operator begins or returns.
    async fn pass(&self, name: String) {
        {
            let mut passed = self.passed.lock();
            let point = (name.clone(), passed.iter().filter(|(other, _)| *other == name).count());
            if self.target.as_ref() == Some(&point) {
                self.killed.cancel();
            }
            passed.push(point);
        }
        if self.killed.is_cancelled() {
            pending::<()>().await;
        }
    }

    /// A client whose writes are steps. Events are left out, since nothing depends on them.
    pub fn client(&self, real: kube::Client) -> kube::Client {
        let killer = self.clone();
        let service = tower::service_fn(move |request: Request<Body>| {
            let (killer, real) = (killer.clone(), real.clone());
            async move {
                let path = request.uri().path();
                let target = ["status", "secrets", "widgets"].into_iter().find(|part| path.contains(part));
                match target.filter(|_| request.method() != Method::GET && !path.contains("/events")) {
                    Some(target) => {
                        killer.around(&format!("{} {target}", request.method()), real.send(request)).await
                    }
                    None => real.send(request).await,
                }
            }
        });
        kube::Client::new(service, "default")
    }
}

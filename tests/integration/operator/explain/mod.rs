//! `/explain`, and the same data through an `Explainer`.

mod causes;
mod endpoint;
mod states;

use std::net::SocketAddr;

use remuda_generic::{
    Explainer,
    explain::{Explanation, State},
    prelude::*,
};
use remuda_operator::Operator;

use super::{Operating, fetch};
use crate::toys::Widget;

/// Stands for a value. No answer may hold it.
const CANARY: &str = "canary-7f3a";

fn serve(operator: Operator) -> (SocketAddr, Operating) {
    let operator = operator.listen("127.0.0.1:0").unwrap();
    (operator.local_addr().unwrap(), Operating::spawn(operator))
}

fn page(namespace: &str, name: &str) -> String {
    format!("/explain/widgets.toys.remuda.test/{namespace}/{name}")
}

/// Waits until `path` answers with all of `parts`. Neither that answer nor its JSON may hold the canary.
async fn says(address: SocketAddr, path: &str, parts: &[&str]) -> String {
    let mut last = String::new();
    let found = remuda_testenv::eventually("an explanation", async || {
        last = fetch(address, path).await.1;
        assert!(!last.contains(CANARY), "{last}");
        parts.iter().all(|part| last.contains(part)).then_some(())
    });
    let found = found.await;
    assert!(found.is_ok(), "{path} lacks one of {parts:?}:\n{last}");
    let (code, json) = fetch(address, &format!("{path}?format=json")).await;
    assert_eq!(code, 200);
    assert!(serde_json::from_str::<serde_json::Value>(&json).is_ok() && !json.contains(CANARY), "{json}");
    last
}

/// Waits until the explanation of a Widget passes `check`.
async fn explained(explainer: &Explainer, key: &Key, check: impl Fn(&Explanation) -> bool) -> Explanation {
    let mut last = None;
    let found = remuda_testenv::eventually("an explanation", async || {
        last = explainer.explain::<Widget>(key).ok();
        last.clone().filter(&check)
    });
    let found = found.await;
    found.unwrap_or_else(|_| panic!("the explanation stopped at {last:#?}"))
}

/// Waits until a run has ended. One that is under way is listed too, but is not in the history yet.
async fn has_run(explainer: &Explainer, key: &Key) {
    explained(explainer, key, |it| !it.runs.is_empty() && !matches!(it.state, State::Running { .. })).await;
}

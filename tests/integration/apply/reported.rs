//! The cases of `fixtures/reported.json`, each run as its `about` says.

use remuda_apply::Apply;
use serde_json::{Value, json};

use super::{
    Bench, object, set,
    wrangler::{items, text},
};
use crate::support::eventually;

const REPORTED: &str = include_str!("../../fixtures/reported.json");

/// Passes again only while the pass says that it has to wait. Any other failure fails the test.
async fn converge(apply: &Apply, desired: &Value) {
    let desired = set(items(desired));
    eventually("a pass that need not wait", async || match apply.apply(&desired).await {
        Err(error) if error.is_pending() => None,
        outcome => Some(outcome.unwrap_or_else(|error| panic!("{error}"))),
    })
    .await;
}

async fn replay(name: &str) {
    let all: Value = serde_json::from_str(REPORTED).unwrap();
    assert_eq!(items(&all["cases"]).len(), CASES);
    let case = items(&all["cases"]).iter().find(|case| case["name"] == name).unwrap();
    let bench = Bench { namespace: name.to_owned(), ..Bench::new().await };
    bench.create(&object("v1", "Namespace", name, json!({}))).await;

    let apply = bench.apply();
    converge(&apply, &case["first"]).await;
    for edit in items(&case["edits"]) {
        bench.edit(&edit["target"], edit["patch"].clone()).await;
    }
    converge(&apply, &case["second"]).await;

    assert!(!items(&case["expect"]).is_empty());
    for expected in items(&case["expect"]) {
        let live = bench.get(&expected["target"]).await;
        let pointer = text(&expected["pointer"]);
        let value = Some(&expected["value"]).filter(|value| !value.is_null());
        assert_eq!(live.pointer(pointer), value, "{pointer}");
    }
    bench.assert_settled(&apply, &set(items(&case["second"]))).await;
}

macro_rules! cases {
    ($($test:ident: $case:literal,)*) => {
        const CASES: usize = [$($case),*].len();
        $(#[tokio::test(flavor = "multi_thread")]
        async fn $test() {
            replay($case).await;
        })*
    };
}

cases! {
    a_desired_env_source_displaces_a_value_set_by_hand: "env-hand-switch",
    an_aggregated_role_keeps_the_rules_that_were_filled_in: "aggregated-role",
    a_binding_follows_its_role_ref: "role-ref",
    a_bound_claim_keeps_what_was_filled_into_its_blanks: "claim-bound-blanks",
    a_pull_secret_that_the_platform_appended_stays: "pull-secrets-shared",
    dropped_replicas_stay_as_the_autoscaler_set_them: "replicas-to-autoscaler",
    a_field_is_stored_by_the_pass_that_adds_it_to_the_crd: "crd-gains-field",
}

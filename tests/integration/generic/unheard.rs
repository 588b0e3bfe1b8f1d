//! Where failures go, as seen from outside the process.

use k8s_openapi::api::core::v1::ConfigMap;
use tokio::time::Instant;

use crate::{
    controllers::{Journal, config_map, namespace, outsider},
    program::Program,
    support::env,
};

const FAILURES: [&str; 7] = [
    "handler moody: panicked",
    "handler moody: failure",
    "handler moody has not returned",
    "setting an object aside",
    "periodic task chore: the chore broke",
    "the loop broke",
    "the run has not returned",
];

/// Runs the program until `output` has every sort of failure, and thousands have happened.
async fn fail(listener: &str, output: impl Fn(&Program) -> &Journal<String>) -> Program {
    let ns = namespace().await;
    outsider().await.controller::<ConfigMap>().create(&config_map(&ns, "misfit", "")).await.unwrap();
    let mut program = Program::start(env().await.kubeconfig(), &["unheard", &ns, listener]);
    program.stdout.has("flooded").await;
    for failure in FAILURES {
        output(&program).until(|lines| lines.iter().any(|line| line.contains(failure))).await;
    }
    program.signal("TERM").await;
    program.exit().await;
    program
}

#[tokio::test(flavor = "multi_thread")]
async fn with_no_subscriber_failures_reach_standard_error_at_a_bounded_rate() {
    for listener in ["nobody", "ended-subscriber"] {
        let began = Instant::now();
        let lines = fail(listener, |program| &program.stderr).await.stderr.all();
        let printed = lines.iter().filter(|line| line.starts_with("ERROR Secret ")).count() as u64;
        assert!((10..=10 + began.elapsed().as_secs() / 2).contains(&printed), "{lines:#?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_subscriber_or_a_logger_gets_the_failures_instead() {
    for listener in ["subscriber", "logger"] {
        assert_eq!(fail(listener, |program| &program.stdout).await.stderr.all(), [""; 0]);
    }
}

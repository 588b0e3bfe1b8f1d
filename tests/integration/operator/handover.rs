//! Elections between processes.

use std::{path::Path, time::UNIX_EPOCH};

use remuda_testenv::{Fault, FaultProxy, Match};

use super::{Arena, BRISK, GLACIAL};
use crate::{program::Program, support::env};

async fn replica(kubeconfig: &Path, arena: &Arena, timings: [u64; 3]) -> Program {
    let [lease, renew, retry] = timings.map(|millis| millis.to_string());
    let program = Program::start(kubeconfig, &["replica", &arena.namespace, &lease, &renew, &retry]);
    program.stdout.has("ready").await;
    program
}

/// A leader in the middle of the handler for `slow`, and a standby with a full cache.
async fn leader_and_standby(leaders_kubeconfig: &Path, timings: [u64; 3]) -> (Arena, Program, Program) {
    let arena = Arena::new().await;
    arena.add("slow").await;
    let leader = replica(leaders_kubeconfig, &arena, timings).await;
    first(&leader, "start slow").await;
    let standby = replica(env().await.kubeconfig(), &arena, timings).await;
    (arena, leader, standby)
}

fn times(lines: &[String], prefix: &str) -> Vec<u128> {
    let matching = lines.iter().filter(|line| line.starts_with(prefix));
    matching.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
}

/// Waits for a line with `prefix`, and returns its time.
async fn first(program: &Program, prefix: &str) -> u128 {
    times(&program.stdout.until(|lines| !times(lines, prefix).is_empty()).await, prefix)[0]
}

fn now() -> u128 {
    UNIX_EPOCH.elapsed().unwrap().as_micros()
}

#[tokio::test(flavor = "multi_thread")]
async fn after_sigterm_the_leader_drains_and_the_standby_takes_over_without_waiting_for_expiry() {
    let (arena, mut leader, standby) = leader_and_standby(env().await.kubeconfig(), GLACIAL).await;
    let before = arena.record().await;
    leader.signal("TERM").await;
    leader.stdout.has("draining").await;
    assert_eq!(arena.record().await, before);

    arena.add("gate").await;
    assert_eq!(leader.exit().await.code(), Some(0), "{:?}", leader.stderr);
    assert!(first(&leader, "end slow").await < first(&standby, "start").await);
    let after = arena.record().await;
    assert_ne!(after.holder_identity, before.holder_identity);
    assert_eq!((before.lease_transitions, after.lease_transitions), (Some(0), Some(1)));
}

#[tokio::test(flavor = "multi_thread")]
async fn after_sigkill_the_standby_takes_over_once_the_lease_has_expired() {
    let (arena, mut leader, standby) = leader_and_standby(env().await.kubeconfig(), BRISK).await;
    let renewed = arena.record().await.renew_time.unwrap().0.as_microsecond().unsigned_abs();
    leader.signal("KILL").await;
    leader.exit().await;
    assert!(first(&standby, "start slow").await >= u128::from(renewed + BRISK[0] * 1000));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_leader_that_is_cut_off_in_a_handler_ends_it_before_the_standby_starts() {
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let (_arena, mut leader, standby) = leader_and_standby(proxy.kubeconfig(), BRISK).await;
    proxy.inject(Match::any(), Fault::Stall);
    assert_eq!(leader.exit().await.code(), Some(1));
    assert!(first(&leader, "end slow").await < first(&standby, "start").await);
    let said = leader.stderr.all().join("\n");
    assert!(said.contains("lost the Lease") && said.contains("not renewed within 6s"), "{said}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_leader_that_was_frozen_past_its_deadline_starts_no_handler_when_it_wakes() {
    let (arena, mut leader, standby) = leader_and_standby(env().await.kubeconfig(), BRISK).await;
    leader.signal("STOP").await;
    first(&standby, "start slow").await;
    for name in ["a", "b", "c", "gate"] {
        arena.add(name).await;
    }
    let (successor, woken) = (arena.holder().await, now());
    leader.signal("CONT").await;
    assert_eq!(leader.exit().await.code(), Some(1));
    assert!(times(&leader.stdout.all(), "start").iter().all(|time| *time < woken), "{:?}", leader.stdout);
    assert_eq!(arena.holder().await, successor);
}

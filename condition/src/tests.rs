use k8s_openapi::{
    api::apps::v1::{Deployment, DeploymentStatus},
    apimachinery::pkg::apis::meta::v1::Condition,
};
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::json;

use crate::*;

const READY: Cond = Cond::new("Ready");
const OTHER: Cond = Cond::new("Other");
const OK: Result<(), &str> = Ok(());
const BROKEN: Result<(), &str> = Err("broken");

fn long_ago() -> Timestamp {
    "2020-01-02T03:04:05Z".parse().unwrap()
}

/// Sets every time back, so that a later stamp shows.
fn aged<S: HasConditions>(mut status: S) -> S {
    for condition in status.conditions_mut() {
        condition.set_transition_time(long_ago());
        condition.set_update_time(long_ago());
    }
    status
}

fn ready() -> Vec<GenericCondition> {
    let mut list = Vec::new();
    READY.set(&mut list, true, Some("Fine"), "all is well");
    aged(list)
}

/// Whether `change` stamps the transition time and the update time.
fn stamps(change: impl FnOnce(&mut Vec<GenericCondition>)) -> (bool, bool) {
    let mut list = ready();
    change(&mut list);
    (READY.get_last_transition(&list) != Some(long_ago()), READY.get_last_updated(&list) != Some(long_ago()))
}

fn said<S: HasConditions>(cond: Cond, status: &S) -> (Option<Status>, Option<&str>, Option<&str>) {
    (cond.get_status(status), cond.get_reason(status), cond.get_message(status))
}

#[test]
fn a_missing_condition_is_neither_true_false_nor_unknown() {
    let status = Deployment::default().status;
    assert!(!READY.is_true(&status) && !READY.is_false(&status) && !READY.is_unknown(&status));
    assert_eq!(said(READY, &status), (None, None, None));
    assert_eq!(READY.get_last_updated(&status), None);
    assert!(!READY.matches_result(&status, None, &OK));
}

#[test]
fn any_setter_appends_a_missing_condition_as_unknown() {
    let mut status = Deployment::default().status;
    READY.set_reason(&mut status, "Waiting");
    OTHER.create_unknown_if_not_exists(&mut status);
    assert_eq!(said(READY, &status), (Some(Status::Unknown), Some("Waiting"), None));
    assert!(OTHER.is_unknown(&status));
    assert!(READY.get_last_transition(&status).is_some());
    assert_eq!(READY.get_last_updated(&status), None);
}

#[test]
fn only_real_changes_stamp_times() {
    assert_eq!(stamps(|list| READY.set_false(list)), (true, true));
    assert_eq!(stamps(|list| READY.set_unknown(list)), (true, true));
    assert_eq!(stamps(|list| READY.set_message(list, "other")), (false, true));
    assert_eq!(stamps(|list| READY.set_reason(list, "Other")), (false, false));
    assert_eq!(stamps(|list| READY.set_true(list)), (false, false));
    assert_eq!(stamps(|list| READY.set_message(list, "all is well")), (false, false));
    assert_eq!(stamps(|list| READY.set_message_if_blank(list, "other")), (false, false));
    assert_eq!(stamps(|list| READY.create_unknown_if_not_exists(list)), (false, false));
    assert_eq!(stamps(|list| READY.touch(list)), (false, true));
}

#[test]
fn a_blank_message_is_filled_once() {
    let mut list = Vec::<GenericCondition>::new();
    READY.set_message_if_blank(&mut list, "first");
    READY.set_message_if_blank(&mut list, "second");
    assert_eq!(READY.get_message(&list), Some("first"));
}

#[test]
fn the_first_entry_of_a_type_counts() {
    let mut list = [ready(), ready()].concat();
    READY.set_false(&mut list);
    assert!(READY.is_false(&list));
    assert_eq!(list[1], ready()[0]);
}

#[test]
fn a_result_sets_status_reason_and_message() {
    let mut list = ready();
    READY.set_result(&mut list, None, &BROKEN);
    assert_eq!(said(READY, &list), (Some(Status::False), Some("Error"), Some("broken")));
    assert!(READY.matches_result(&list, None, &BROKEN) && READY.matches_result(&list, Some(""), &BROKEN));
    assert!(!READY.matches_result(&list, Some("Disk"), &BROKEN));
    assert!(!READY.matches_result(&list, None, &Err::<(), _>("otherwise")));
    assert!(!READY.matches_result(&list, None, &OK));

    READY.set_result(&mut list, Some("Disk"), &BROKEN);
    assert_eq!(READY.get_reason(&list), Some("Disk"));
    READY.set_result(&mut list, None, &OK);
    assert_eq!(said(READY, &list), (Some(Status::True), None, None));
    assert!(READY.matches_result(&list, None, &OK));
}

#[test]
fn wranglers_shape_is_stored_as_go_stores_it() {
    let mut list = Vec::<GenericCondition>::new();
    READY.set_true(&mut list);
    READY.set_last_updated(&mut list, "2024-05-01T12:00:00.75+02:00".parse().unwrap());
    list[0].last_transition_time = None;
    assert_eq!(
        json!(list),
        json!([{ "type": "Ready", "status": "True", "lastUpdateTime": "2024-05-01T10:00:00Z" }])
    );
}

#[test]
fn what_go_stored_is_read_and_not_rewritten() {
    let stored = json!([
        { "type": "Ready", "status": "True", "lastUpdateTime": "yesterday", "message": "" },
        { "type": "Other", "status": "" },
    ]);
    let old: Vec<GenericCondition> = serde_json::from_value(stored.clone()).unwrap();
    assert_eq!((READY.get_last_updated(&old), OTHER.get_status(&old)), (None, None));
    let mut new = old.clone();
    READY.set_false(&mut new);
    READY.succeeded(&mut new, Some(3));
    settle(&old, &mut new);
    assert_eq!(json!(new), stored);
}

#[test]
fn a_required_reason_follows_the_status_until_one_is_given() {
    let cond = Cond::from("example.com/disk-ready".to_owned());
    let mut list = Vec::<Condition>::new();
    cond.create_unknown_if_not_exists(&mut list);
    assert_eq!(list[0].reason, "DiskReadyUnknown");
    cond.set_true(&mut list);
    assert_eq!(list[0].reason, "DiskReady");
    cond.set_false(&mut list);
    assert_eq!(list[0].reason, "NotDiskReady");
    cond.set_reason(&mut list, "Given");
    cond.set_true(&mut list);
    assert_eq!(list[0].reason, "Given");
}

#[test]
fn only_a_required_reason_is_reworded() {
    for (given, stored) in [
        ("a_b,c:d", "a_b,c:d"),
        ("disk not found", "DiskNotFound"),
        ("404", "Reason404"),
        ("a:", "A"),
        ("é", "Ready"),
    ] {
        let mut strict = Vec::<Condition>::new();
        let mut free = ready();
        READY.set(&mut strict, true, Some(given), "");
        READY.set_reason(&mut free, given);
        assert_eq!((READY.get_reason(&strict), READY.get_reason(&free)), (Some(stored), Some(given)));
    }
}

#[test]
fn a_long_message_is_cut_between_characters_and_still_matches() {
    let (mut list, failure) = (Vec::<Condition>::new(), Err::<(), _>("é".repeat(20_000)));
    READY.set_result(&mut list, None, &failure);
    assert_eq!(list[0].message, "é".repeat(16_382) + "...");
    assert!(READY.matches_result(&list, None, &failure));
}

#[test]
fn a_field_that_the_shape_lacks_causes_no_change() {
    #[derive(Clone, Debug, Default, PartialEq)]
    struct Bare {
        r#type: String,
        status: Option<Status>,
        updated: String,
        seen: i64,
    }
    condition_shape!(Bare { type_: r#type, status, last_update_time: updated, observed_generation: seen });

    let mut list = Vec::<Bare>::new();
    READY.failed(&mut list, Some(4), Some("Disk"), "broken");
    let old = aged(list);
    assert_eq!((said(READY, &old), old[0].seen), ((Some(Status::False), None, None), 4));
    let mut new = old.clone();
    READY.failed(&mut new, Some(4), Some("Network"), "otherwise");
    assert_eq!(new, old);
}

#[test]
fn kstatus_sets_both_conditions() {
    let clear = (Some(Status::False), None, None);
    let mut list = Vec::<GenericCondition>::new();
    kstatus::set_error(&mut list, "broken");
    assert_eq!(said(kstatus::RECONCILING, &list), clear);
    assert_eq!(said(kstatus::STALLED, &list), (Some(Status::True), Some("Stalled"), Some("broken")));
    kstatus::set_transitioning(&mut list, "busy");
    assert_eq!(said(kstatus::RECONCILING, &list), (Some(Status::True), Some("Reconciling"), Some("busy")));
    assert_eq!(said(kstatus::STALLED, &list), clear);
    kstatus::set_active(&mut list);
    assert_eq!((said(kstatus::RECONCILING, &list), said(kstatus::STALLED, &list)), (clear, clear));
}

#[test]
fn a_report_records_the_generation() {
    let mut list = Vec::<Condition>::new();
    READY.failed(&mut list, Some(1), None, "broken");
    assert_eq!(said(READY, &list), (Some(Status::False), Some("Error"), Some("broken")));
    assert_eq!(READY.get_observed_generation(&list), Some(1));
    READY.succeeded(&mut list, Some(2));
    assert_eq!(said(READY, &list), (Some(Status::True), Some("Ready"), None));
    assert_eq!(READY.get_observed_generation(&list), Some(2));
}

#[test]
fn no_condition_and_the_empty_name_report_nothing() {
    let mut status = DeploymentStatus::default();
    NoCondition.failed(&mut status, Some(1), None, "broken");
    Cond::new("").failed(&mut status, Some(1), None, "broken");
    READY.touch(&mut status);
    READY.settle(&DeploymentStatus::default(), &mut status);
    assert_eq!(status, DeploymentStatus::default());
}

#[test]
fn keeping_restores_a_changed_a_dropped_and_an_absent_condition() {
    let mut old = ready();
    OTHER.set_true(&mut old);
    for change in [Cond::set_false, Cond::remove] as [fn(&Cond, &mut Vec<GenericCondition>); 2] {
        let mut new = old.clone();
        change(&READY, &mut new);
        READY.keep(&old, &mut new);
        assert_eq!(new, old);
    }

    let old = Some(DeploymentStatus::default());
    let mut new = old.clone();
    READY.set_true(&mut new);
    READY.keep(&old, &mut new);
    assert_eq!(new, old);
}

#[test]
fn settling_keeps_the_stamps_of_real_changes() {
    let afresh = |holds, message| {
        stamps(|list| {
            let old = std::mem::take(list);
            READY.set(list, holds, Some("Fine"), message);
            OTHER.settle(&old, list);
        })
    };
    assert_eq!(afresh(true, "all is well"), (false, false));
    assert_eq!(afresh(true, "still well"), (false, true));
    assert_eq!(afresh(false, "all is well"), (true, true));
}

type Step = (&'static str, bool, Option<String>, String);

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let name = prop::sample::select(&["Ready", "example.com/2nd", "x"][..]);
    let text = || prop_oneof!["[a-bA-B1 _,:é]{0,5}", Just("a,".repeat(600))];
    prop::collection::vec((name, any::<bool>(), prop::option::of(text()), text()), 1..8)
}

fn run<C: Shape>(mut list: Vec<C>, steps: &[Step]) -> Vec<C> {
    for (name, holds, reason, message) in steps {
        Cond::new(name).set(&mut list, *holds, reason.as_deref(), message);
    }
    list
}

fn check_repeats<C: Shape + PartialEq + std::fmt::Debug>(steps: &[Step]) {
    let old = aged(run(Vec::<C>::new(), steps));
    assert_eq!(run(old.clone(), &steps[steps.len() - 1..]), old);
    for start in [Vec::new(), old.clone()] {
        let mut new = run(start, steps);
        settle(&old, &mut new);
        assert_eq!(new, old);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn repeating_the_same_work_changes_nothing(steps in steps()) {
        check_repeats::<Condition>(&steps);
        check_repeats::<GenericCondition>(&steps);
        check_repeats::<k8s_openapi::api::apps::v1::DeploymentCondition>(&steps);
    }
}

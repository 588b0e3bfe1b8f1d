//! How runs are kept apart, crashed, settled and reported.

use std::{
    fs,
    process::Command,
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use remuda_testenv::explore::Point;

use super::*;
use crate::toys::{Gadget, GadgetSpec};

const CRASH: &str = "crash after create configmaps child #1 in step 1";

/// Notes whether the child was there already, which is so only after [`CRASH`].
fn register_forgetful(factory: &SharedControllerFactory) {
    operate(factory, async |toy| {
        if !toy.note().is_empty() {
            return Ok(());
        }
        let was_there = toy.config_maps.get(&toy.namespace, "child").await.is_ok();
        toy.keep(&toy.child("child", "1")).await?;
        toy.set_note(if was_there { "adopted" } else { "made" }).await
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn one_point_is_replayed_by_its_name_and_a_field_can_be_ignored() {
    let env = env().await;
    let explore = |point| env.explore(register_forgetful, create).only(point);
    let report = found(explore(CRASH)).await;
    assert_found(&report, &[CRASH], r#"after step 1 (create Widget toy)"#);
    assert!(report.passed.is_empty());
    let replay = report.findings[0].replay.clone().unwrap();
    assert!(replay.starts_with(&format!("REMUDA_EXPLORE_ONLY='{CRASH}' ")), "{replay}");

    assert_eq!(explore(CRASH).ignore("Widget", "status.note").await.unwrap().passed.len(), 1);
    let unknown = explore("crash somewhere").await.unwrap_err();
    assert!(
        matches!(&unknown, ExploreError::UnknownPoint { known, .. } if known.iter().any(|name| name == CRASH))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_point_that_is_never_reached_is_reported() {
    let register = |factory: &SharedControllerFactory| {
        register_forgetful(factory);
        factory.controller::<Secret>().cache();
    };
    let report = env().await.explore(register, create).only("lag of secrets").await.unwrap();
    assert!(matches!(report.unreached[..], [Point::Lag { .. }]), "{report}");
    assert!(report.to_string().contains("not reached: lag of secrets"), "{report}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_that_keeps_failing_or_writing_is_named() {
    let env = env().await;
    let failing = |factory: &SharedControllerFactory| {
        operate(factory, async |_| {
            Err(HandlerError::from("no disk").with_retry_after(Duration::from_secs(3600)))
        });
    };
    let report = found(env.explore(failing, create)).await;
    assert_found(&report, &["none"], "/toy keeps failing");
    assert!(report.to_string().contains("no disk"), "{report}");

    let hot = |factory: &SharedControllerFactory| {
        operate(factory, async |toy| toy.set_note(&format!("{}+", toy.note())).await)
    };
    let report = found(env.explore(hot, create)).await;
    assert_found(&report, &["none"], "update widgets.toys.remuda.test/status toy was sent");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_timed_retry_is_waited_for_and_a_periodic_timer_is_not() {
    let register = |factory: &SharedControllerFactory| {
        let runs = Arc::new(AtomicUsize::new(0));
        operate(factory, async move |toy| {
            if runs.fetch_add(1, Ordering::SeqCst) == 0 {
                return Err(HandlerError::retry_after(Duration::from_millis(300)));
            }
            toy.widgets.enqueue_after(&toy.namespace, "toy", Duration::from_secs(3600));
            Ok(toy.keep(&toy.child("child", "1")).await?)
        });
    };
    assert_eq!(env().await.explore(register, create).only(CRASH).await.unwrap().passed.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_crash_ends_spawned_tasks_and_a_check_sees_what_they_left_undone() {
    let build = async |client: kube::Client, cluster: &Cluster| {
        let factory = SharedControllerFactory::new(client);
        let receipt = cluster.folder().join("receipt");
        operate(&factory, async move |toy| {
            if toy.config_maps.get(&toy.namespace, "child").await.is_err() {
                let task = tokio::spawn(async move {
                    let _ = toy.keep(&toy.child("child", "1")).await;
                    fs::write(receipt, "sent")
                });
                task.await??;
            }
            Ok(())
        });
        Ok(factory)
    };
    let check = async |cluster: &Cluster| {
        assert!(cluster.folder().join("receipt").exists(), "no receipt");
        Ok(())
    };
    let report = found(env().await.explore_with(build, create).check(check).only(CRASH)).await;
    assert_found(&report, &[CRASH], "no receipt");
}

#[tokio::test(flavor = "multi_thread")]
async fn neither_a_secrets_value_nor_its_copy_nor_its_digest_is_shown() {
    let register = |factory: &SharedControllerFactory| {
        operate(factory, async |toy| {
            if toy.secrets.get(&toy.namespace, "key").await.is_ok() {
                return Ok(());
            }
            let was_there = toy.config_maps.get(&toy.namespace, "child").await.is_ok();
            toy.keep(&toy.child("child", "1")).await?;
            let password = if was_there { "hunter-two" } else { "hunter-one" };
            toy.keep(&toy.child("copy", &format!("db://me:{password}@host"))).await?;
            toy.set_note(&remuda_apply::name::hex(password, 16)).await?;
            let metadata = json!({"namespace": toy.namespace, "name": "key"});
            toy.secrets
                .create(&from_json(json!({"metadata": metadata, "stringData": {"key": password}})))
                .await?;
            Ok(())
        });
    };
    let report = found(env().await.explore(register, create).only(CRASH)).await;
    let expected =
        ["configmaps copy: data.value", "secrets key: data.key", "widgets.toys.remuda.test toy: status.note"];
    assert_eq!(
        report.findings[0].lines[1..],
        expected.map(|field| format!("{field} differs (the values are hidden)"))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn runs_outside_their_namespace_are_undone_and_other_tests_are_left_alone() {
    let env = env().await;
    let other = env.namespace().await.unwrap();
    let outsider = SharedControllerFactory::new(env.client().unwrap());
    let widgets = outsider.controller::<Widget>();
    let gadgets = outsider.controller::<Gadget>();
    let bystander = widgets.create(&toys::widget(&other, "bystander", 1)).await.unwrap();
    gadgets.create(&toys::gadget(&other, 1)).await.unwrap();
    let second = format!("{other}-second");

    let scenario = async |cluster: &Cluster| {
        assert_eq!(cluster.get::<Gadget>(&other).await?.unwrap().spec.size, 1);
        let whole = async {
            cluster.update(&other, |gadget: &mut Gadget| gadget.spec.size = 2).await?;
            cluster.create(&Gadget::new(&second, GadgetSpec { size: 1 })).await?;
            create(cluster).await
        };
        cluster.step("everything", whole).await
    };
    let register =
        |factory: &SharedControllerFactory| operate(factory, async |toy| toy.set_note("seen").await);
    let report = env.explore(register, scenario).await.unwrap();
    assert!(report.passed.len() >= 7, "{report}");
    assert!(gadgets.get(&second).await.unwrap_err().is_not_found());
    assert_eq!(widgets.get(&other, "bystander").await.unwrap(), bystander);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_program_that_ends_by_itself_is_a_failure_with_its_last_words() {
    let command = |_: &std::path::Path, _: &Cluster| {
        let mut command = Command::new("sh");
        command.args(["-c", "echo no such flag; exit 2"]);
        command
    };
    assert_found(&found(env().await.explore_program(command, create)).await, &["none"], "> no such flag");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_name_that_varies_is_one_name_and_a_reference_to_it_still_counts() {
    // The note is written first, and a later life then chooses another name.
    let register = |factory: &SharedControllerFactory| {
        let life = fastrand::u64(..);
        operate(factory, async move |toy| {
            let name = format!("child-{}", remuda_apply::name::hex(&format!("{}{life}", toy.namespace), 8));
            if toy.note().is_empty() {
                toy.set_note(&name).await?;
            }
            Ok(toy.keep(&toy.child(&name, "1")).await?)
        });
    };
    let point = "crash before create configmaps child-* #1 in step 1";
    let report = found(env().await.explore(register, create).only(point)).await;
    assert_found(&report, &[point], "toy: status.note is ");
    assert!(report.to_string().contains("«name of child-*»"), "{report}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_create_in_protobuf_as_go_sends_it_is_named_by_its_object() {
    const CONFIG_MAP: &[u8] = b"k8s\0\x0a\x0f\x0a\x02v1\x12\x09ConfigMap\x12\x09\x0a\x07\x0a\x05child";
    const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
    let build = async |client: kube::Client, _: &Cluster| {
        let factory = SharedControllerFactory::new(client.clone());
        operate(&factory, async move |toy| {
            if toy.config_maps.get(&toy.namespace, "child").await.is_err() {
                let request = http::Request::post(format!("/api/v1/namespaces/{}/configmaps", toy.namespace));
                let request =
                    request.header("content-type", PROTOBUF).header("accept", format!("{PROTOBUF}, */*"));
                client.request::<ConfigMap>(request.body(CONFIG_MAP.to_vec())?).await?;
            }
            Ok(())
        });
        Ok(factory)
    };
    assert_eq!(env().await.explore_with(build, create).only(CRASH).await.unwrap().passed.len(), 1);
}

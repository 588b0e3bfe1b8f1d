//! Small operators with one planted bug each, and their fixed versions.

use super::*;

const STATUS: &str = "update widgets.toys.remuda.test/status toy #1 in step 1";

#[tokio::test(flavor = "multi_thread")]
async fn a_generated_secret_that_is_recorded_too_late_is_made_twice() {
    let register = |factory: &SharedControllerFactory, is_fixed: bool| {
        operate(factory, async move |toy| {
            if !toy.note().is_empty() {
                return Ok(());
            }
            let earlier = toy.secrets.cache().list(Some(&toy.namespace), &Selector::everything())?;
            if let Some(secret) = earlier.first().filter(|_| is_fixed) {
                return toy.set_note(&secret.name_any()).await;
            }
            let metadata = json!({"namespace": toy.namespace, "generateName": "key-"});
            let secret = json!({"metadata": metadata, "stringData": {"key": fastrand::u128(..).to_string()}});
            let secret = toy.secrets.create(&from_json(secret)).await?;
            toy.set_note(&secret.name_any()).await
        });
    };
    let points = [
        "crash after create secrets key-* #1 in step 1",
        &format!("crash before {STATUS}"),
        &format!("conflict on {STATUS}"),
        &format!("server error on {STATUS}"),
    ];
    let report = explore_both(register, create).await;
    assert_found(&report, &points, "secrets key-*: created 2 times, and once in the clean run");
}

#[tokio::test(flavor = "multi_thread")]
async fn work_that_is_marked_done_before_it_is_done_is_lost() {
    let register = |factory: &SharedControllerFactory, is_fixed: bool| {
        operate(factory, async move |toy| {
            let is_there = toy.config_maps.cache().get(&toy.namespace, "child")?.is_some();
            if is_fixed || is_there {
                toy.keep(&toy.child("child", "1")).await?;
            }
            if toy.note() == "done" {
                return Ok(());
            }
            toy.set_note("done").await?;
            // Only a crash gets past this.
            while toy.keep(&toy.child("child", "1")).await.is_err() {}
            Ok(())
        });
    };
    let points = [
        "deletion of configmaps child after step 1",
        &format!("crash after {STATUS}"),
        "crash before create configmaps child #1 in step 1",
    ];
    let report = explore_both(register, create).await;
    assert_found(&report, &points, "configmaps child: the clean run writes it, and here it is missing");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_conflict_that_is_taken_for_success_loses_an_update() {
    let register = |factory: &SharedControllerFactory, is_fixed: bool| {
        operate(factory, async move |toy| {
            let size = toy.widget.spec.size;
            match toy.keep(&toy.child("child", &size.to_string())).await {
                Err(error) if error.is_conflict() && size > 1 && !is_fixed => Ok(()),
                kept => Ok(kept?),
            }
        });
    };
    let report = explore_both(register, create_and_resize).await;
    let difference = r#"configmaps child: data.value is "1", and "2" in the clean run"#;
    assert_found(&report, &["conflict on update configmaps child #1 in step 2"], difference);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_child_that_is_replaced_after_a_server_error_is_deleted_too_often() {
    let register = |factory: &SharedControllerFactory, is_fixed: bool| {
        operate(factory, async move |toy| {
            let size = toy.widget.spec.size;
            let kept = toy.keep(&toy.child("child", &size.to_string())).await;
            if kept.as_ref().is_err_and(|error| !error.is_conflict()) && size > 1 && !is_fixed {
                toy.config_maps.delete(&toy.namespace, "child", &DeleteParams::default()).await?;
            }
            Ok(kept?)
        });
    };
    let report = explore_both(register, create_and_resize).await;
    let excess = "configmaps child: deleted once, and 0 times in the clean run";
    let points = ["get configmaps child #1", "update configmaps child #1", "get configmaps child #2"];
    let points = points.map(|request| format!("server error on {request} in step 2"));
    assert_found(&report, &points.each_ref().map(String::as_str), excess);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_decision_for_good_from_a_lagging_cache_is_wrong() {
    let register = |factory: &SharedControllerFactory, is_fixed: bool| {
        let settings = factory.controller::<ConfigMap>().cache();
        operate(factory, async move |toy| {
            let has_settings = settings.get(&toy.namespace, "settings")?.is_some();
            if toy.note().is_empty() || is_fixed {
                toy.set_note(if has_settings { "custom" } else { "default" }).await?;
            }
            Ok(())
        });
    };
    let scenario = async |cluster: &Cluster| {
        cluster.create(&from_json::<ConfigMap>(json!({"metadata": {"name": "settings"}}))).await?;
        create(cluster).await
    };
    let report = explore_both(register, scenario).await;
    assert_found(&report, &["lag of configmaps past step 1"], r#"status.note is "default", and "custom""#);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cleanup_that_needs_the_delete_event_is_missed() {
    let register = |factory: &SharedControllerFactory, is_fixed: bool| {
        operate(factory, async move |toy| {
            let mut child = toy.child("child", "1");
            child.owner_references_mut().extend(toy.widget.owner_ref(&()).filter(|_| is_fixed));
            Ok(toy.keep(&child).await?)
        });
        let children = factory.controller::<ConfigMap>();
        factory.controller::<Widget>().on_change("cleanup", async move |key, widget| {
            if widget.is_none() && !is_fixed {
                match children.delete(key.namespace().unwrap(), "child", &DeleteParams::default()).await {
                    Err(error) if error.is_not_found() => {}
                    deleted => deleted?,
                }
            }
            Ok(None)
        });
    };
    let points = ["crash before delete configmaps child #1 in step 2", "down across step 2"];
    assert_found(
        &explore_both(register, create_and_delete).await,
        &points,
        "configmaps child: it is left here",
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn two_copies_of_a_random_password_drift_apart_and_neither_is_shown() {
    let register = |factory: &SharedControllerFactory, is_fixed: bool| {
        operate(factory, async move |toy| {
            let mut password = json!({"stringData": {"password": format!("hunter{}", fastrand::u64(..))}});
            for name in ["server", "client"] {
                password["metadata"] = json!({"namespace": toy.namespace, "name": name});
                match toy.secrets.get(&toy.namespace, name).await {
                    Ok(live) if is_fixed => password = json!({"data": live.data}),
                    Ok(_) => {}
                    Err(error) if error.is_not_found() => {
                        drop(toy.secrets.create(&from_json(password.clone())).await?)
                    }
                    Err(error) => return Err(error.into()),
                }
            }
            Ok(())
        });
    };
    let points = [
        "crash after create secrets server #1 in step 1",
        "server error on get secrets client #1 in step 1",
        "crash before create secrets client #1 in step 1",
        "conflict on create secrets client #1 in step 1",
        "server error on create secrets client #1 in step 1",
    ];
    let report = explore_both(register, create).await;
    assert_found(
        &report,
        &points,
        "secrets server: data.password differs from data.password of secrets client",
    );
    assert!(!report.to_string().contains("hunter"), "{report}");
}

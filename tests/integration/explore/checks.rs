//! The checks that need no crash at a write: a planted bug for each, its fixed version, and what must raise no alarm.

use std::time::Duration;

use k8s_openapi::api::batch::v1::Job;
use remuda_generic::register_children_handler;

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_child_that_is_rewritten_at_each_start_is_found() {
    let register = |factory: &SharedControllerFactory, is_fixed: bool| {
        // A time is the same as any other time when runs are compared.
        let started = if is_fixed { "once".to_owned() } else { format!("{:.0}", run::now()) };
        operate(factory, async move |toy| Ok(toy.keep(&toy.child("child", &started)).await?));
    };
    let report = explore_both(register, create).await;
    assert_found(&report, &["restart after step 1"], "configmaps child: data.value changed");
    assert_advises(&report, r#".skip(Check::Restart, "ConfigMap")"#);
    let skipping =
        env().await.explore(|factory| register(factory, false), create).skip(Check::Restart, "ConfigMap");
    assert_eq!(skipping.only("restart after step 1").await.unwrap().passed.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_child_that_is_not_watched_is_not_repaired_unless_a_timer_does_it() {
    let register = |factory: &SharedControllerFactory, has_timer: bool| {
        operate(factory, async move |toy| {
            if has_timer {
                run::again_after(Duration::from_secs(3600));
            }
            Ok(toy.write(&toy.child("child", "1")).await?)
        });
    };
    let report = explore_both(register, create).await;
    let points = ["deletion of configmaps child after step 1", "edit of configmaps child after step 1"];
    assert_found(&report, &points, "configmaps child: it has not come back");
    assert_advises(&report, r#".skip(Check::Drift, "ConfigMap")"#);
    env()
        .await
        .explore(|factory| register(factory, false), create)
        .skip(Check::Drift, "configmap")
        .await
        .unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_field_that_the_operator_does_not_compare_is_not_repaired() {
    let register = |factory: &SharedControllerFactory, is_fixed: bool| {
        operate(factory, async move |toy| {
            let mut child = toy.child("child", "1");
            child.data.get_or_insert_default().insert("zone".into(), "north".into());
            let live = toy.config_maps.cache().get(&toy.namespace, "child")?;
            let looks_right = live.is_some_and(|live| {
                live.data.iter().any(|data| data.get("value").is_some_and(|it| it == "1"))
            });
            if is_fixed || !looks_right {
                toy.keep(&child).await?;
            }
            Ok(())
        });
    };
    let report = explore_both(register, create).await;
    assert_found(&report, &["edit of configmaps child after step 1"], "data.zone was edited");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_child_of_an_earlier_spec_that_is_never_deleted_is_found() {
    let register = |factory: &SharedControllerFactory, is_fixed: bool| {
        operate(factory, async move |toy| {
            let name = format!("size-{}", toy.widget.spec.size);
            let all = toy.config_maps.cache().list(Some(&toy.namespace), &Selector::everything())?;
            for old in all.iter().filter(|old| old.name_any() != name && is_fixed) {
                toy.config_maps.delete(&toy.namespace, &old.name_any(), &DeleteParams::default()).await?;
            }
            Ok(toy.keep(&toy.child(&name, "1")).await?)
        });
    };
    let report = explore_both(register, create_and_resize).await;
    assert_eq!(name_of(&report.findings[0]), "fresh create after step 2", "{report}");
    let difference = "configmaps size-1: it is left after the update, and a fresh create does not make it";
    assert_eq!(report.findings[0].lines[1..], [difference]);
    assert_advises(&report, r#".skip(Check::Update, "ConfigMap")"#);
    let exploration = env().await.explore(|factory| register(factory, false), create_and_resize);
    exploration.skip(Check::Update, "ConfigMap").await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_child_without_an_owner_is_left_by_a_delete() {
    let register = |factory: &SharedControllerFactory, is_fixed: bool| {
        operate(factory, async move |toy| {
            let child = if is_fixed { toy.owned_child("child", "1") } else { toy.child("child", "1") };
            Ok(toy.keep(&child).await?)
        });
    };
    let report = explore_both(register, create_and_delete).await;
    assert_eq!(name_of(&report.findings[0]), "fresh create after step 2", "{report}");
    assert_eq!(
        report.findings[0].lines[1..],
        ["configmaps child: it is left after the delete, and is not marked to stay"]
    );
    assert_advises(&report, r#".skip(Check::Delete, "ConfigMap")"#);
    let exploration = env().await.explore(|factory| register(factory, false), create_and_delete);
    exploration.skip(Check::Delete, "ConfigMap").await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_owned_child_is_no_leftover_where_no_garbage_collector_runs() {
    let env = TestEnv::start().await.unwrap();
    env.install_crds([toys::lenient(Widget::crd())]).await.unwrap();
    let register = |factory: &SharedControllerFactory| {
        operate(factory, async |toy| Ok(toy.keep(&toy.owned_child("child", "1")).await?));
    };
    let report = env.explore(register, create_and_delete).only("fresh create after step 2").await;
    assert_eq!(report.unwrap().passed.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failed_read_that_is_taken_for_a_missing_secret_changes_the_password() {
    let register = |factory: &SharedControllerFactory, is_fixed: bool| {
        operate(factory, async move |toy| {
            match toy.secrets.get(&toy.namespace, "key").await {
                Ok(_) => return Ok(()),
                Err(error) if is_fixed && !error.is_not_found() => return Err(error.into()),
                Err(_) => {}
            }
            let data = json!({"password": format!("hunter{}", fastrand::u64(..))});
            let secret = from_json(
                json!({"metadata": {"namespace": toy.namespace, "name": "key"}, "stringData": data}),
            );
            if toy.secrets.create(&secret).await.is_err_and(|error| error.is_already_exists()) {
                toy.secrets.update(&secret).await?;
            }
            toy.secrets
                .get(&toy.namespace, "key")
                .await
                .map(drop)
                .or(Err("the Secret is not there yet".into()))
        });
    };
    let report = explore_both(register, create_and_resize).await;
    let point = "server error on get secrets key #1 in step 2";
    assert_found(&report, &[point], "secrets key: data.password has been given a new value");
    assert_advises(&report, r#".skip(Check::StableValue, "Secret")"#);
    assert!(!report.to_string().contains("hunter"), "{report}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_child_that_is_recorded_after_its_create_leaks_only_if_the_crash_lasts() {
    let register = |factory: &SharedControllerFactory, is_fixed: bool| {
        operate(factory, async move |toy| {
            let name = format!("size-{}", toy.widget.spec.size);
            if !toy.note().is_empty() && toy.note() != name {
                match toy.config_maps.delete(&toy.namespace, toy.note(), &DeleteParams::default()).await {
                    Err(error) if error.is_not_found() => {}
                    deleted => deleted?,
                }
            }
            if is_fixed {
                toy.set_note(&name).await?;
            }
            toy.keep(&toy.child(&name, "1")).await?;
            if is_fixed { Ok(()) } else { toy.set_note(&name).await }
        });
    };
    let report = explore_both(register, create_and_resize).await;
    let point = "crash after create configmaps size-1 #1 in step 1, down through step 2";
    assert_eq!(name_of(&report.findings[0]), point, "{report}");
    assert!(report.findings[0].to_string().contains("configmaps size-1: it is left here"), "{report}");
    assert_advises(&report, r#".skip(Check::LastingCrash, "ConfigMap")"#);
}

#[tokio::test(flavor = "multi_thread")]
async fn children_that_are_created_once_or_kept_and_finished_jobs_raise_no_alarm() {
    let env = crate::support::workloads_env().await;
    env.install_crds([toys::lenient(Widget::crd())]).await.unwrap();
    let children = async |widget: Arc<Widget>| {
        let size = widget.spec.size.to_string();
        let data = json!({"password": fastrand::u64(..).to_string(), "first-size": size});
        let once: Secret = from_json(json!({"metadata": {"name": "once"}, "stringData": data}));
        let metadata = json!({"name": "kept", "annotations": {"helm.sh/resource-policy": "keep"}});
        let kept: ConfigMap = from_json(json!({"metadata": metadata, "data": {"size": size}}));
        let pod = json!({"restartPolicy": "Never", "containers": [{"name": "main", "image": "migrate"}]});
        let job: Job = from_json(
            json!({"metadata": {"name": format!("to-{size}")}, "spec": {"template": {"spec": pod}}}),
        );
        Ok(ObjectSet::new().with_created_once(&once).with(&kept).with(&job))
    };
    let register = |factory: &SharedControllerFactory| {
        let apply = factory.apply().with_cache_types(&factory.controller::<Secret>());
        let apply = apply
            .with_cache_types(&factory.controller::<ConfigMap>())
            .with_cache_types(&factory.controller::<Job>());
        let apply = apply.with_no_delete_gvk(gvk_of::<Job>());
        register_children_handler(&factory.controller::<Widget>(), apply, "toy", children, Default::default())
    };
    let scenario = async |cluster: &Cluster| {
        create_and_resize(cluster).await?;
        cluster.delete::<Widget>("toy").await
    };
    let report = env.explore(register, scenario).await.unwrap();
    let passed: Vec<_> = report.passed.iter().map(ToString::to_string).collect();
    for point in
        ["deletion of secrets once after step 1", "fresh create after step 2", "fresh create after step 3"]
    {
        assert!(passed.iter().any(|name| name == point), "no `{point}` in {passed:#?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_operator_that_refuses_a_spec_or_is_paused_may_keep_its_children() {
    let register = |factory: &SharedControllerFactory| {
        operate(factory, async |toy| match toy.widget.spec.size {
            2 => Err(HandlerError::terminal("the size must be odd")),
            size => Ok(toy.keep(&toy.child("child", &size.to_string())).await?),
        });
        factory.controller::<Widget>().pause_on("example.com/paused", |_, _| ());
    };
    let scenario = async |cluster: &Cluster| {
        create_and_resize(cluster).await?;
        let pause = |widget: &mut Widget| {
            widget.spec.size = 3;
            widget.annotations_mut().insert("example.com/paused".into(), "true".into());
        };
        cluster.update("toy", pause).await?;
        cluster.update("toy", |widget: &mut Widget| widget.annotations_mut().clear()).await
    };
    env().await.explore(register, scenario).await.unwrap();
}

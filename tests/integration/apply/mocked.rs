//! Handlers that call `Apply`, tested with no server and no runtime.

use futures::FutureExt;
use k8s_openapi::api::{apps::v1::Deployment, core::v1::ConfigMap};
use remuda_apply::{
    Action, Error,
    mock::{self, MockApply},
};
use remuda_generic::{mock::MockControllerOf, prelude::*};

use crate::controllers::{config_map, deployment, value_of};

/// The handler under test. Tells how much it changed.
async fn copy_settings(apply: Apply, web: &Deployment) -> Result<usize, HandlerError> {
    let desired = ObjectSet::new().with(&config_map("shop", "settings", &web.name_any()));
    let apply = apply
        .with_set_id("settings")
        .with_owner(web)
        .with_set_owner_reference(true, false)
        .with_cache_types(&MockControllerOf::<ConfigMap>::new());
    Ok(apply.apply(&desired).await?.changes().len())
}

fn now<T>(work: impl Future<Output = T>) -> T {
    work.now_or_never().unwrap()
}

#[test]
fn a_mock_sees_the_set_and_its_objects_and_gives_the_report() {
    let mut mock = MockApply::new();
    mock.expect_apply().once().returning(|target, desired| {
        assert_eq!(target.set_id(), Some("settings"));
        assert_eq!(target.owner().unwrap().to_string(), "Deployment.apps shop/web");
        assert!(target.sets_owner_reference());
        assert_eq!(value_of(&desired.get::<ConfigMap>("settings")?.unwrap()), "web");
        Ok(mock::report([mock::change::<ConfigMap>(Action::Create, Key::namespaced("shop", "settings"))]))
    });
    assert_eq!(now(copy_settings(mock.into(), &deployment("shop", "web"))).unwrap(), 1);
}

#[test]
fn a_mocks_error_reaches_the_handler() {
    let mut mock = MockApply::new();
    mock.expect_apply().returning(|_, _| Err(ClientError::forbidden("settings").into()));
    let error = now(copy_settings(mock.into(), &deployment("shop", "web"))).unwrap_err();
    assert!(error.to_string().contains("forbidden"), "{error}");
}

#[test]
#[should_panic(expected = "fewer than expected")]
fn a_call_that_was_expected_and_not_made_fails_the_test() {
    let mut mock = MockApply::new();
    mock.expect_clean_up().once();
    drop(Apply::from(mock).with_set_id("settings"));
}

#[test]
fn a_mock_gets_what_a_pass_would_and_has_no_server() {
    let mut mock = MockApply::new();
    mock.expect_dry_run().once().withf(|_, desired| desired.len() == 2).returning(|_, _| Ok(mock::plan([])));
    let apply = Apply::from(mock);
    let desired = ObjectSet::new().with(&config_map("shop", "settings", ""));
    assert!(matches!(now(apply.apply(&desired)), Err(Error::Unnamed)));
    let apply = apply.with_set_id("settings");
    let nameless = ObjectSet::new().with(&ConfigMap::default());
    assert!(matches!(now(apply.apply(&nameless)), Err(Error::InvalidObject { .. })));
    let doubling = apply.with_injector(|objects| {
        objects.push(objects[0].clone());
        Ok(())
    });
    assert!(now(doubling.dry_run(&desired)).unwrap().is_empty());

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let error = runtime.block_on(async { apply.rest().client().apiserver_version().await }).unwrap_err();
    assert!(error.to_string().contains("a mock has no server"), "{error}");
}

#[test]
fn an_object_set_gives_its_objects_back_typed() {
    let set = ObjectSet::new()
        .with(&config_map("shop", "web", "first"))
        .with(&deployment("shop", "web"))
        .with(&config_map("shop", "web", "last"));
    assert_eq!(value_of(&set.get::<ConfigMap>("web").unwrap().unwrap()), "last");
    assert_eq!(set.get::<ConfigMap>("other").unwrap(), None);
    assert_eq!(set.objects_of::<Deployment>().unwrap(), [deployment("shop", "web")]);
}

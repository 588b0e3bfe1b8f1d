//! Writes single objects, and only if they change.
//!
//! These take the caches, clients, controllers and mocks of either scope. A `build` function edits a copy, and its
//! failure stops the write. Nothing is retried here: a conflict goes back to the queue, which runs the key again.
//!
//! ```
//! use k8s_openapi::api::core::v1::ConfigMap;
//! use remuda_generic::{ControllerOf, metadata, prelude::*, write};
//!
//! async fn ensure(config_maps: &ControllerOf<ConfigMap>) -> Result<ConfigMap, HandlerError> {
//!     let key = Key::namespaced("shop", "settings");
//!     write::create_or_update(&key, &config_maps.cache(), config_maps, |settings| {
//!         metadata::set_managed_by_label(settings, "shop-operator");
//!         Ok(())
//!     })
//!     .await
//! }
//! ```

mod access;

use std::{
    borrow::Borrow,
    collections::{HashMap, HashSet},
    sync::Arc,
};

pub use access::{Deleter, Getter, Setter};
use kube::api::{DeleteParams, Preconditions};
use remuda_rest::Key;

use crate::{
    ClientError, HandlerError, Object, StatusClient, UpdateClient,
    support::{equivalent, unchanged},
};

/// The object, or if there is none a blank one with the key's name and namespace.
#[doc(alias = "GetOrNew")]
pub async fn get_or_new<K: Object + Default, Via>(
    key: &Key,
    getter: &Arc<impl Getter<K, Via> + ?Sized>,
) -> Result<Arc<K>, HandlerError> {
    Ok(Getter::find(&**getter, key).await?.unwrap_or_else(|| {
        let mut blank = K::default();
        blank.meta_mut().name = Some(key.name().into());
        blank.meta_mut().namespace = key.namespace().map(Into::into);
        Arc::new(blank)
    }))
}

/// Lets `build` edit what [`get_or_new`] gives. Then creates the object if it is new, and otherwise acts as [`update`].
#[doc(alias = "CreateOrUpdate")]
pub async fn create_or_update<K: Object + Default, Via>(
    key: &Key,
    getter: &Arc<impl Getter<K, Via> + ?Sized>,
    setter: &Arc<impl Setter<K> + ?Sized>,
    build: impl FnOnce(&mut K) -> Result<(), HandlerError>,
) -> Result<K, HandlerError> {
    let object = get_or_new(key, getter).await?;
    match object.meta().resource_version {
        Some(_) => update(&*object, setter, build).await,
        None => Ok(setter.create(&built(&*object, build)?).await?),
    }
}

/// Lets `build` edit a copy of `object`, and saves it if it differs. Returns the server's object, or else the copy.
pub async fn update<K: Object>(
    object: &K,
    client: &Arc<impl UpdateClient<K> + ?Sized>,
    build: impl FnOnce(&mut K) -> Result<(), HandlerError>,
) -> Result<K, HandlerError> {
    let edited = built(object, build)?;
    Ok(if unchanged(object, &edited) { edited } else { client.update(&edited).await? })
}

/// Lets `build` edit a copy of `object`, and saves its status if that differs. Edits outside the status are dropped.
#[doc(alias = "UpdateStatus")]
pub async fn update_status<K: Object>(
    object: &K,
    client: &Arc<impl StatusClient<K> + ?Sized>,
    build: impl FnOnce(&mut K) -> Result<(), HandlerError>,
) -> Result<K, HandlerError> {
    let edited = built(object, build)?;
    let before = serde_json::to_value(object)?;
    let after = serde_json::to_value(&edited)?;
    let same = equivalent(&before["status"], &after["status"]);
    Ok(if same { object.clone() } else { client.update_status(&edited).await? })
}

fn built<K: Clone>(
    object: &K,
    build: impl FnOnce(&mut K) -> Result<(), HandlerError>,
) -> Result<K, HandlerError> {
    let mut copy = object.clone();
    build(&mut copy).map(|()| copy)
}

/// Deletes, in order, each of `actual` that is not among `expected` by namespace and name. An expected object that
/// names no namespace spares its name in all of them. With nothing expected, all are deleted.
///
/// Each is deleted by its UID, so one that is gone or was created anew is passed over. Any other failure ends the call.
pub async fn cleanup<K: Object, Via>(
    actual: &[impl Borrow<K> + Sync],
    expected: &[K],
    deleter: &Arc<impl Deleter<K, Via> + ?Sized>,
) -> Result<(), ClientError> {
    let mut namespaces_of = HashMap::<String, HashSet<Option<String>>>::new();
    for key in expected.iter().map(Key::of) {
        namespaces_of.entry(key.name().into()).or_default().insert(key.namespace().map(Into::into));
    }
    for object in actual {
        let object: &K = object.borrow();
        let key = Key::of(object);
        let meta = object.meta();
        let spared = namespaces_of.get(key.name()).is_some_and(|namespaces| {
            key.namespace().is_none() || namespaces.contains(&None) || namespaces.contains(&meta.namespace)
        });
        if spared {
            continue;
        }
        let this_one = Preconditions { uid: meta.uid.clone(), resource_version: None };
        match Deleter::delete_key(&**deleter, &key, &DeleteParams::background().preconditions(this_one)).await
        {
            Err(error) if error.is_not_found() || error.is_conflict() => {}
            outcome => outcome?,
        }
    }
    Ok(())
}

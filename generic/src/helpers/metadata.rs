//! Reads and edits an object's labels, annotations and owners, in memory.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Resource, ResourceExt};

use crate::{Selector, SelectorError};

/// The label that names the tool which manages an object.
pub const MANAGED_BY_LABEL: &str = "app.kubernetes.io/managed-by";

const KYVERNO: &str = "kyverno";

/// Sets a label, and returns all labels.
#[doc(alias = "SetLabel")]
pub fn set_label<'a>(
    object: &'a mut impl Resource,
    key: &str,
    value: &str,
) -> &'a mut BTreeMap<String, String> {
    let labels = object.labels_mut();
    labels.insert(key.into(), value.into());
    labels
}

/// The value of a label.
#[doc(alias = "GetLabel")]
pub fn get_label<'a>(object: &'a impl Resource, key: &str) -> Option<&'a str> {
    object.labels().get(key).map(String::as_str)
}

/// Whether the label exists, even with an empty value.
#[doc(alias = "HasLabel")]
pub fn has_label(object: &impl Resource, key: &str) -> bool {
    object.labels().contains_key(key)
}

/// Whether the label exists and has this value.
#[doc(alias = "CheckLabel")]
pub fn check_label(object: &impl Resource, key: &str, value: &str) -> bool {
    get_label(object, key) == Some(value)
}

/// Sets an annotation.
#[doc(alias = "SetAnnotation")]
pub fn set_annotation(object: &mut impl Resource, key: &str, value: &str) {
    object.annotations_mut().insert(key.into(), value.into());
}

/// Whether the annotation exists, even with an empty value.
#[doc(alias = "HasAnnotation")]
pub fn has_annotation(object: &impl Resource, key: &str) -> bool {
    object.annotations().contains_key(key)
}

/// Adds an owner reference, and keeps those to other owners.
///
/// A reference to this owner, or to an earlier one of its group, kind and name, is updated and keeps its flags.
#[doc(alias = "SetOwner")]
pub fn set_owner(object: &mut impl Resource, api_version: &str, kind: &str, name: &str, uid: &str) {
    fn group(api_version: &str) -> &str {
        api_version.rsplit_once('/').unwrap_or_default().0
    }
    let owners = object.owner_references_mut();
    let namesake = |owner: &OwnerReference| {
        owner.name == name && owner.kind == kind && group(&owner.api_version) == group(api_version)
    };
    let known = owners.iter().position(|owner| owner.uid == uid).or_else(|| owners.iter().position(namesake));
    let place = known.unwrap_or_else(|| {
        owners.push(OwnerReference::default());
        owners.len() - 1
    });
    let owner = &mut owners[place];
    (owner.api_version, owner.kind, owner.name, owner.uid) =
        (api_version.into(), kind.into(), name.into(), uid.into());
}

/// Sets [`MANAGED_BY_LABEL`] to `manager`.
pub fn set_managed_by_label(object: &mut impl Resource, manager: &str) {
    set_label(object, MANAGED_BY_LABEL, manager);
}

/// Whether [`MANAGED_BY_LABEL`] is `manager`.
pub fn is_managed_by(object: &impl Resource, manager: &str) -> bool {
    check_label(object, MANAGED_BY_LABEL, manager)
}

/// Selects the objects that another manager has, or none. Fails if `manager` is no valid label value.
pub fn selector_not_managed_by(manager: &str) -> Result<Selector, SelectorError> {
    Selector::everything().not_equal(MANAGED_BY_LABEL, manager)
}

/// [`set_managed_by_label`] for `kyverno`.
#[doc(alias = "SetManagedByKyvernoLabel")]
pub fn set_managed_by_kyverno_label(object: &mut impl Resource) {
    set_managed_by_label(object, KYVERNO);
}

/// [`is_managed_by`] for `kyverno`.
#[doc(alias = "IsManagedByKyverno")]
pub fn is_managed_by_kyverno(object: &impl Resource) -> bool {
    is_managed_by(object, KYVERNO)
}

/// [`selector_not_managed_by`] for `kyverno`.
#[doc(alias = "SelectorNotManagedByKyverno")]
pub fn selector_not_managed_by_kyverno() -> Result<Selector, SelectorError> {
    selector_not_managed_by(KYVERNO)
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;

    use super::*;

    #[test]
    fn an_empty_label_is_not_a_missing_one() {
        let mut object = ConfigMap::default();
        set_label(&mut object, "a", "1");
        assert_eq!(set_label(&mut object, "a", "").len(), 1);
        let read = |key| (get_label(&object, key), has_label(&object, key), check_label(&object, key, ""));
        assert_eq!([read("a"), read("b")], [(Some(""), true, true), (None, false, false)]);
        assert!(!check_label(&object, "a", "1"));
    }

    #[test]
    fn an_annotation_is_set_and_found_even_if_empty() {
        let mut object = ConfigMap::default();
        assert!(!has_annotation(&object, "a"));
        set_annotation(&mut object, "a", "1");
        set_annotation(&mut object, "a", "");
        assert!(
            has_annotation(&object, "a") && object.annotations()["a"].is_empty() && !has_label(&object, "a")
        );
    }

    #[test]
    fn setting_an_owner_keeps_the_others_and_replaces_its_predecessor() {
        let mut object = ConfigMap::default();
        set_owner(&mut object, "apps/v1beta1", "Deployment", "web", "old");
        object.owner_references_mut()[0].controller = Some(true);
        set_owner(&mut object, "example.com/v1", "Deployment", "web", "other");
        for _ in 0..2 {
            set_owner(&mut object, "apps/v1", "Deployment", "web", "new");
        }
        let owners = object
            .owner_references()
            .iter()
            .map(|owner| (&*owner.api_version, &*owner.uid, owner.controller));
        assert_eq!(
            owners.collect::<Vec<_>>(),
            [("apps/v1", "new", Some(true)), ("example.com/v1", "other", None)]
        );
    }

    #[test]
    fn the_managed_by_label_tells_managers_apart() {
        let [mut kyverno, mut helm, unmanaged] = std::array::from_fn(|_| ConfigMap::default());
        set_managed_by_kyverno_label(&mut kyverno);
        set_managed_by_label(&mut helm, "Helm");
        let objects = [kyverno, helm, unmanaged];
        let others = selector_not_managed_by_kyverno().unwrap();
        assert_eq!(objects.each_ref().map(is_managed_by_kyverno), [true, false, false]);
        assert_eq!(objects.each_ref().map(|object| is_managed_by(object, "Helm")), [false, true, false]);
        assert_eq!(objects.each_ref().map(|object| others.matches(object.labels())), [false, true, true]);
        assert_eq!(others.to_string(), "app.kubernetes.io/managed-by!=kyverno");
        assert!(selector_not_managed_by("a,b=c").is_err());
    }
}

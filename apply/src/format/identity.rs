//! The label and annotations that say which set an object belongs to: how they are written, hashed and recognised.

use std::{borrow::Cow, fmt, sync::Arc};

use kube::core::{GroupVersionKind, ObjectMeta};
use remuda_rest::Key;
use serde::Deserialize;
use serde_json::Value;
use sha1::{Digest, Sha1};

use crate::{
    HASH_LABEL, HOME_ANNOTATION, ID_ANNOTATION, OWNER_GVK_ANNOTATION, OWNER_NAME_ANNOTATION,
    OWNER_NAMESPACE_ANNOTATION, ObjectId, json, kind::split_api_version, marks,
};

/// The annotations that name a set, in the order in which they are hashed.
const ANNOTATIONS: [&str; 4] =
    [ID_ANNOTATION, OWNER_GVK_ANNOTATION, OWNER_NAME_ANNOTATION, OWNER_NAMESPACE_ANNOTATION];

/// The name of a set: its id and its owner.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Membership {
    /// The set's id. May be empty if there is an owner.
    pub set_id: String,
    /// The set's owner.
    pub owner: Option<(GroupVersionKind, Key)>,
}

impl Membership {
    /// The set that a child's annotations name.
    pub fn of(meta: &ObjectMeta) -> Option<Self> {
        let annotations = meta.annotations.as_ref()?;
        Self::read(ANNOTATIONS.map(|key| annotations.get(key).map_or("", String::as_str)))
    }

    /// Like [`Membership::of`], but reads the child's JSON without decoding the rest of it.
    pub fn of_json(json: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Annotated<'a> {
            #[serde(borrow)]
            metadata: Metadata<'a>,
        }
        #[derive(Deserialize)]
        struct Metadata<'a> {
            #[serde(borrow)]
            annotations: Marks<'a>,
        }
        #[derive(Deserialize, Default)]
        #[serde(default)]
        struct Marks<'a> {
            #[serde(borrow, rename = "objectset.rio.cattle.io/id")]
            id: Cow<'a, str>,
            #[serde(borrow, rename = "objectset.rio.cattle.io/owner-gvk")]
            gvk: Cow<'a, str>,
            #[serde(borrow, rename = "objectset.rio.cattle.io/owner-name")]
            name: Cow<'a, str>,
            #[serde(borrow, rename = "objectset.rio.cattle.io/owner-namespace")]
            namespace: Cow<'a, str>,
        }
        let marks = serde_json::from_slice::<Annotated<'_>>(json).ok()?.metadata.annotations;
        Self::read([&marks.id, &marks.gvk, &marks.name, &marks.namespace])
    }

    pub(crate) fn of_value(object: &Value) -> Option<Self> {
        Self::read(ANNOTATIONS.map(|key| json::annotation(object, key).unwrap_or_default()))
    }

    fn read([set_id, gvk, name, namespace]: [&str; 4]) -> Option<Self> {
        let owner = match gvk {
            "" if set_id.is_empty() => return None,
            "" => None,
            _ if name.is_empty() => return None,
            _ => {
                let (api_version, kind) = gvk.split_once(", Kind=")?;
                let (group, version) = split_api_version(api_version);
                Some((GroupVersionKind::gvk(group, version, kind), Key::new(Some(namespace), name)))
            }
        };
        Some(Self { set_id: set_id.to_owned(), owner })
    }

    /// The value of [`HASH_LABEL`] on the set's members. Different sets can have the same one.
    #[doc(alias = "GetLabelsAndAnnotations")]
    pub fn label_value(&self) -> String {
        Identity::new(&self.set_id, self.owner.as_ref().map(|(gvk, key)| (gvk, key))).hash
    }
}

impl fmt::Display for Membership {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "set {:?}", self.set_id)?;
        self.owner.iter().try_for_each(|(gvk, key)| write!(f, " of {} {} {key}", gvk.api_version(), gvk.kind))
    }
}

/// The values of the label and annotations that mark the members of one set.
///
/// They include the owner's API version, although the set stays the same when that changes. So a member may be marked
/// with another version, or with a former id, and then has another hash.
#[derive(Hash)]
pub(crate) struct Identity {
    pub hash: String,
    /// The value for each of [`ANNOTATIONS`].
    values: [Option<String>; 4],
    pub former_ids: Arc<[String]>,
    /// If the owner is in another cluster, the ids by which [`HOME_ANNOTATION`] may name it. Apply writes the first.
    pub owner_cluster_ids: Option<Vec<String>>,
}

/// Whether a live object belongs to the set, going by its label and annotations.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ownership {
    /// The object has the set's label and annotations. Only such an object is ever pruned.
    Member,
    /// The object has the set's label or its annotations but not both, and nothing points to another set.
    PartlyMarked,
    /// The object has no set's label, or is a copy of a member under another name.
    Unmanaged,
    /// The object has another set's label or annotations.
    OtherSet,
    /// The object is marked as a member, but was made for an owner of the same name in another cluster.
    OtherHome,
    /// The object is marked as a member, but does not name its owner's cluster. It may be updated, but not pruned.
    UnknownHome,
}

impl Identity {
    pub fn new(set_id: &str, owner: Option<(&GroupVersionKind, &Key)>) -> Self {
        let values = [
            Some(set_id.to_owned()),
            owner.map(|(gvk, _)| [&gvk.group, "/", &gvk.version, ", Kind=", &gvk.kind].concat()),
            owner.map(|(_, key)| key.name().to_owned()),
            owner.map(|(_, key)| key.namespace().unwrap_or_default().to_owned()),
        ];
        let hash = hash_of(values.iter().flatten().map(String::as_str));
        Self { hash, values, former_ids: Arc::default(), owner_cluster_ids: None }
    }

    /// The value of the members' [`HOME_ANNOTATION`].
    pub fn owner_cluster_id(&self) -> Option<&str> {
        self.owner_cluster_ids.as_ref()?.first().map(String::as_str)
    }

    /// The set's id, followed by its former ids.
    pub fn ids(&self) -> impl Iterator<Item = &str> {
        self.values[0].iter().chain(&*self.former_ids).map(String::as_str)
    }

    /// The hashes that members have under a former id, or if they name the owner in one of these API versions.
    pub fn other_hashes(&self, versions: &[String]) -> Vec<String> {
        if versions.is_empty() && self.former_ids.is_empty() {
            return Vec::new();
        }
        let [_, gvk, name, namespace] =
            self.values.each_ref().map(|value| value.as_deref().unwrap_or_default());
        let mut gvks = vec![gvk.to_owned()];
        if let Some((group, kind)) = group_kind_of(gvk) {
            gvks.extend(versions.iter().map(|version| format!("{group}/{version}, Kind={kind}")));
        }
        let all = self.ids().flat_map(|id| gvks.iter().map(move |gvk| hash_of([id, gvk, name, namespace])));
        all.filter(|hash| *hash != self.hash).collect()
    }

    /// Whether a member may have the value `found` in the annotation at `position` of [`ANNOTATIONS`].
    fn allows(&self, position: usize, found: &str) -> bool {
        let ours = self.values[position].as_deref().unwrap_or_default();
        found == ours
            || match ANNOTATIONS[position] {
                ID_ANNOTATION => self.former_ids.iter().any(|id| id == found),
                OWNER_GVK_ANNOTATION => {
                    group_kind_of(found).is_some_and(|kind| Some(kind) == group_kind_of(ours))
                }
                _ => false,
            }
    }

    /// Sets the label and annotations on `object`, replacing those of any other set.
    pub fn mark_as_member(&self, object: &mut Value) {
        json::set(object, &["metadata", "labels"], HASH_LABEL, &*self.hash);
        json::edit(object, &["metadata", "annotations"], |annotations| {
            let marks = ANNOTATIONS.into_iter().zip(self.values.iter().map(Option::as_deref));
            for (key, value) in marks.chain([(HOME_ANNOTATION, self.owner_cluster_id())]) {
                match value {
                    Some(value) => annotations.insert(key.into(), value.into()),
                    None => annotations.remove(key),
                };
            }
        });
    }

    /// Classifies `live`, whose last-applied record is `record`.
    pub fn ownership(&self, id: &ObjectId, live: &Value, record: Option<&Value>) -> Ownership {
        let found = ANNOTATIONS.map(|key| json::annotation(live, key));
        let mut marks = found.iter().enumerate();
        let annotated = marks.clone().all(|(at, found)| self.allows(at, found.unwrap_or_default()));
        let contradicted = marks.any(|(at, found)| found.is_some_and(|found| !self.allows(at, found)));
        let label = json::label(live, HASH_LABEL);
        let labelled = label.is_some_and(|label| {
            label == self.hash || annotated && label == hash_of(found.into_iter().flatten())
        });
        let ownership = match (labelled, annotated) {
            (true, true) => Ownership::Member,
            (false, true) => Ownership::PartlyMarked,
            (true, false) if !contradicted => Ownership::PartlyMarked,
            _ if label.is_none() => return Ownership::Unmanaged,
            _ => return Ownership::OtherSet,
        };
        if record.is_some_and(|record| !describes(record, id)) {
            return Ownership::Unmanaged;
        }
        match (json::annotation(live, HOME_ANNOTATION), &self.owner_cluster_ids) {
            (Some(home), ours) if !ours.iter().flatten().any(|ours| ours == home) => Ownership::OtherHome,
            (None, Some(_)) if ownership == Ownership::Member => Ownership::UnknownHome,
            _ => ownership,
        }
    }
}

fn hash_of<'a>(values: impl IntoIterator<Item = &'a str>) -> String {
    hex::encode(values.into_iter().fold(Sha1::new(), Digest::chain_update).finalize())
}

fn group_kind_of(owner_gvk: &str) -> Option<(&str, &str)> {
    let (api_version, kind) = owner_gvk.split_once(", Kind=")?;
    Some((split_api_version(api_version).0, kind))
}

/// Guesses the other API versions that a kind may have or have had: `v1alpha1`, `v1beta1`, `v2` and so on for `v1`.
pub(crate) fn guess_other_versions(gvk: &GroupVersionKind) -> Vec<String> {
    const MOST_PREVIEWS: u32 = 8;
    if gvk.group.is_empty() {
        return Vec::new();
    }
    let digits = gvk.version.trim_start_matches('v').split(|c: char| !c.is_ascii_digit()).next();
    let major: u32 = digits.and_then(|digits| digits.parse().ok()).unwrap_or(1);
    let mut versions = Vec::new();
    for major in major.saturating_sub(2).max(1)..=major.saturating_add(1) {
        versions.push(format!("v{major}"));
        for stage in ["alpha", "beta"] {
            versions.extend((1..=MOST_PREVIEWS).map(|number| format!("v{major}{stage}{number}")));
        }
    }
    versions.retain(|version| *version != gvk.version);
    versions
}

/// Whether `record` was written for this object and not copied. Go truncates names, and often omits the kind.
fn describes(record: &Value, id: &ObjectId) -> bool {
    let (group, kind) = id.kind();
    let agrees =
        |recorded: &str, actual: &str| recorded.is_empty() || marks::is_recorded_as(recorded, actual);
    agrees(json::meta(record, "name"), id.key.name())
        && id.key.namespace().is_none_or(|namespace| agrees(json::meta(record, "namespace"), namespace))
        && agrees(json::text(&record["kind"]), kind)
        && record["apiVersion"].as_str().is_none_or(|api_version| {
            let (recorded, _) = split_api_version(api_version);
            // Deployments, DaemonSets and Ingresses were once in "extensions". A long group is truncated.
            recorded == group || recorded == "extensions" || marks::is_recorded_as(api_version, group)
        })
}

#[cfg(test)]
mod tests {
    use kube::core::ApiResource;
    use remuda_rest::ResourceType;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_record_describes_its_object_however_long_the_group_is() {
        for length in 60..70 {
            let id = |letter: &str| {
                let gvk = GroupVersionKind::gvk(&letter.repeat(length), "v1", "Widget");
                let resource = ResourceType::new(ApiResource::from_gvk(&gvk), false);
                ObjectId { resource, key: Key::cluster("w") }
            };
            let desired =
                json!({"apiVersion": id("a").resource.api().api_version, "metadata": {"name": "w"}});
            let record = crate::format::record::of(id("a").kind(), &desired);
            assert!(describes(&record, &id("a")) && !describes(&record, &id("b")), "{length}");
        }
    }

    #[test]
    fn a_stamped_object_names_its_set_in_every_form() {
        let owner = (GroupVersionKind::gvk("apps", "v1", "Deployment"), Key::namespaced("a", "b"));
        for owner in [None, Some(owner)] {
            let set = Membership { set_id: "a \"set\"".into(), owner };
            let mut object = json!({"metadata": {"annotations": {"other": "x"}}});
            assert_eq!(Membership::of_json(object.to_string().as_bytes()), None);
            Identity::new(&set.set_id, set.owner.as_ref().map(|(gvk, key)| (gvk, key)))
                .mark_as_member(&mut object);
            let meta = serde_json::from_value(object["metadata"].clone()).unwrap();
            for read in [Membership::of(&meta), Membership::of_json(object.to_string().as_bytes())] {
                assert_eq!(read.as_ref(), Some(&set));
            }
        }
    }
}

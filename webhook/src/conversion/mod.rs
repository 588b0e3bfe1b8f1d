//! Converts objects through their kind's hub version, so that the way back restores all that the way there dropped.
//!
//! An object is its metadata, which passes unchanged, and its *body*, which the user's functions convert. Both
//! stay [text](crate::json) throughout.

#[cfg(feature = "proptest")]
mod check;
pub(crate) mod guard;
mod partial;
mod remainder;
pub(crate) mod review;
mod version;

use std::{borrow::Cow, collections::BTreeSet, fmt};

#[cfg(feature = "proptest")]
pub use check::check_round_trips;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use remainder::Remainder;
use remuda_generic::{Key, Kind};
use version::Version;

use crate::{Error, json};

/// A version and its hub, each of which converts to the other.
#[derive(Clone)]
pub(crate) struct Spoke {
    version: Version,
    hub: Version,
}

impl Spoke {
    pub fn new<Other, Hub>() -> Self
    where
        Other: Kind + TryFrom<Hub, Error: fmt::Display>,
        Hub: Kind + TryFrom<Other, Error: fmt::Display>,
    {
        Self { version: Version::new::<Other, Hub>(), hub: Version::new::<Hub, Other>() }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Conversions(Vec<Spoke>);

impl Conversions {
    pub fn add(&mut self, spoke: Spoke) {
        self.0.push(spoke);
    }

    /// The names of the CRDs whose objects are converted.
    pub fn crds(&self) -> BTreeSet<String> {
        self.0.iter().map(|spoke| spoke.hub.crd()).collect()
    }

    /// Whether each kind has one hub, and the CRDs of those kinds no version that cannot reach it.
    pub fn check(&self, crds: &[CustomResourceDefinition]) -> Result<(), Error> {
        for Spoke { version, hub } in &self.0 {
            let name = hub.crd();
            let invalid = |why: &str| Err(Error::Invalid(format!("cannot convert {name}: {why}")));
            let spokes = || self.0.iter().filter(|spoke| spoke.hub.crd() == name);
            if version.crd() != name || version.api().version == hub.api().version {
                return invalid("give `convert` two different versions of one kind");
            }
            if spokes().any(|spoke| spoke.hub.api().version != hub.api().version) {
                return invalid("give each `convert` of the kind the same hub, as its second type");
            }
            let own = crds.iter().filter(|crd| crd_name(crd) == name);
            for served in own.flat_map(|crd| &crd.spec.versions).filter(|version| version.served) {
                if served.name != hub.api().version
                    && spokes().all(|spoke| spoke.version.api().version != served.name)
                {
                    return invalid(&format!("its CRD serves {}, which has no `convert`", served.name));
                }
            }
        }
        Ok(())
    }

    pub fn convert(&self, object: &str, wanted: &str) -> Result<String, Error> {
        let [present, kind] = ["apiVersion", "kind"].map(|field| json::text(json::get(object, field)));
        self.route(object, &kind, &present, wanted).map_err(|why| {
            let key = key_of(object);
            Error::Conversion(format!("cannot convert the {kind} {key} from {present} to {wanted}: {why}"))
        })
    }

    fn route(&self, object: &str, kind: &str, present: &str, wanted: &str) -> Result<String, String> {
        if present == wanted {
            return Ok(object.to_owned());
        }
        let spokes = || self.0.iter().filter(|spoke| spoke.hub.api().kind == kind);
        // The hub has no spoke.
        let spoke_of = |version: &str| match spokes().find(|spoke| spoke.version.api().api_version == version)
        {
            None if spokes().all(|spoke| spoke.hub.api().api_version != version) => {
                Err(format!("this release has no conversion for {version}"))
            }
            found => Ok(found),
        };
        let mut object = Cow::from(object);
        if let Some(spoke) = spoke_of(present)? {
            object = step(&object, &spoke.version, &spoke.hub)?.into();
        }
        if let Some(spoke) = spoke_of(wanted)? {
            object = step(&object, &spoke.hub, &spoke.version)?.into();
        }
        Ok(object.into_owned())
    }
}

pub(crate) fn crd_name(crd: &CustomResourceDefinition) -> String {
    format!("{}.{}", crd.spec.names.plural, crd.spec.group)
}

fn key_of(object: &str) -> Key {
    let metadata = json::get(object, "metadata");
    let [namespace, name] = ["namespace", "name"].map(|field| json::text(json::get(metadata, field)));
    Key::new(Some(&*namespace).filter(|namespace| !namespace.is_empty()), &name)
}

/// Frees an owned `object` before it makes the canonical copy.
fn body_of(object: impl AsRef<str>) -> Result<String, String> {
    if !json::is_object(object.as_ref()) {
        return Err("it is no object".to_owned());
    }
    let body = json::without(object.as_ref(), &["apiVersion", "kind", "metadata"]);
    drop(object);
    json::canonical(&body)
}

fn annotations_of(object: &str) -> &str {
    json::get(json::get(object, "metadata"), "annotations")
}

/// The metadata of `object` with these annotations, and without the fields `left_out`.
fn metadata_of(object: &str, annotations: &str, left_out: &[&str]) -> String {
    let fields = json::fields(json::get(object, "metadata"));
    let kept = fields.filter(|(name, _)| *name != "annotations" && !left_out.contains(name));
    json::object(kept.chain((annotations != "{}").then_some(("annotations", annotations))))
}

fn step(object: &str, from: &Version, to: &Version) -> Result<String, String> {
    let mut annotations = json::canonical(annotations_of(object))?;
    let earlier = Remainder::take(&mut annotations, &to.api().version, &from.api().version);
    // `ObjectMeta` would hold the `managedFields` as a tree of small maps.
    let metadata = metadata_of(object, &annotations, &["managedFields"]);
    let body = from.without_nulls(body_of(object)?);
    let plain = to.without_nulls(from.convert(&metadata, &body)?);
    // Anybody who can write the object can write the annotations, so they must not make the object unreadable.
    let restored = earlier.map(|remainder| remainder.restore(&plain));
    let attempt = restored.and_then(|restored| Some((to.convert(&metadata, &restored).ok()?, restored)));
    let (back, converted) = match attempt {
        Some(both) => both,
        None => (to.convert(&metadata, &plain).map_err(|why| format!("there is no way back: {why}"))?, plain),
    };
    let remainder = Remainder::between(&body, &from.without_nulls(back));
    drop(body);
    remainder.put(&mut annotations, &from.api().version, &to.api().version)?;
    Ok(to.object(&metadata_of(object, &annotations, &[]), &converted))
}

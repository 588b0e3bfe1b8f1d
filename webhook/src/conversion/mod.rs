//! Converts custom resources between API versions, through each kind's hub version. Fields that the target version
//! lacks are [preserved](preserved) in annotations, so a round trip loses nothing.
//!
//! An object consists of its metadata, which passes unchanged, and its *body*, which the user's functions convert. Both
//! are handled as [JSON text](crate::json) throughout.

#[cfg(feature = "proptest")]
mod check;
pub(crate) mod guard;
mod partial;
mod preserved;
pub(crate) mod review;
mod version;

use std::{borrow::Cow, collections::BTreeSet, fmt};

#[cfg(feature = "proptest")]
pub use check::check_round_trips;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use preserved::PreservedFields;
use remuda_generic::{Key, Kind};
use version::TypedVersion;

use crate::{Error, json};

/// An API version other than the hub, with the conversions to and from the hub.
#[derive(Clone)]
pub(crate) struct Spoke {
    version: TypedVersion,
    hub: TypedVersion,
}

impl Spoke {
    pub fn new<Other, Hub>() -> Self
    where
        Other: Kind + TryFrom<Hub, Error: fmt::Display>,
        Hub: Kind + TryFrom<Other, Error: fmt::Display>,
    {
        Self { version: TypedVersion::new::<Other, Hub>(), hub: TypedVersion::new::<Hub, Other>() }
    }
}

/// All conversions of one operator.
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

    /// Checks that each kind has one hub, and that every version which its CRD serves has a conversion.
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

    /// Converts `object` to the `apiVersion` that is `wanted`.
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
        // `Ok(None)` for the hub itself.
        let spoke_of = |version: &str| match spokes().find(|spoke| spoke.version.api().api_version == version)
        {
            None if spokes().all(|spoke| spoke.hub.api().api_version != version) => {
                Err(format!("this release has no conversion for {version}"))
            }
            found => Ok(found),
        };
        let mut object = Cow::from(object);
        if let Some(spoke) = spoke_of(present)? {
            object = convert_once(&object, &spoke.version, &spoke.hub)?.into();
        }
        if let Some(spoke) = spoke_of(wanted)? {
            object = convert_once(&object, &spoke.hub, &spoke.version)?.into();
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
    Key::new(Some(&namespace), &name)
}

/// The canonical JSON of everything but `apiVersion`, `kind` and `metadata`. An owned `object` is freed early, to lower
/// the peak of memory.
fn body_of(object: impl AsRef<str>) -> Result<String, String> {
    if !json::is_object(object.as_ref()) {
        return Err("the JSON is not an object".to_owned());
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

/// Converts between a spoke and the hub, in either direction. It restores the fields of `to` that an earlier conversion
/// preserved, and preserves the fields of `from` that would not survive the way back.
fn convert_once(object: &str, from: &TypedVersion, to: &TypedVersion) -> Result<String, String> {
    let mut annotations = json::canonical(annotations_of(object))?;
    let earlier = PreservedFields::take(&mut annotations, &to.api().version, &from.api().version);
    // Decoded into `ObjectMeta`, `managedFields` would become a tree of small maps that takes a lot of memory.
    let metadata = metadata_of(object, &annotations, &["managedFields"]);
    let body = from.without_nulls(body_of(object)?);
    let plain = to.without_nulls(from.convert(&metadata, &body)?);
    // Anybody who can write the object can write the annotations, so restored fields that break the conversion are
    // dropped.
    let restored = earlier.map(|preserved| preserved.restore(&plain));
    let attempt = restored.and_then(|restored| Some((to.convert(&metadata, &restored).ok()?, restored)));
    let (back, converted) = match attempt {
        Some(both) => both,
        None => (to.convert(&metadata, &plain).map_err(|why| format!("cannot convert back: {why}"))?, plain),
    };
    let preserved = PreservedFields::between(&body, &from.without_nulls(back));
    drop(body);
    preserved.put(&mut annotations, &from.api().version, &to.api().version)?;
    Ok(to.object(&metadata_of(object, &annotations, &[]), &converted))
}

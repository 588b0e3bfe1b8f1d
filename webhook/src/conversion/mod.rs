//! Converts objects through their kind's hub version, so that the way back restores all that the way there dropped.
//!
//! An object is its metadata, which passes unchanged, and its *body*, which the user's functions convert.

#[cfg(feature = "proptest")]
mod check;
mod partial;
mod remainder;
pub(crate) mod review;
mod version;

use std::{collections::BTreeSet, fmt};

#[cfg(feature = "proptest")]
pub use check::check_round_trips;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use remainder::Remainder;
use remuda_generic::{Key, Kind};
use serde_json::Value;
use version::Version;

use crate::Error;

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
            if version.crd() != name || version.api.version == hub.api.version {
                return invalid("give `convert` two different versions of one kind");
            }
            if spokes().any(|spoke| spoke.hub.api.version != hub.api.version) {
                return invalid("give each `convert` of the kind the same hub, as its second type");
            }
            let own = crds.iter().filter(|crd| crd_name(crd) == name);
            for served in own.flat_map(|crd| &crd.spec.versions).filter(|version| version.served) {
                if served.name != hub.api.version
                    && spokes().all(|spoke| spoke.version.api.version != served.name)
                {
                    return invalid(&format!("its CRD serves {}, which has no `convert`", served.name));
                }
            }
        }
        Ok(())
    }

    pub fn convert(&self, object: Value, wanted: &str) -> Result<Value, Error> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let present = text(&object["apiVersion"]);
        let kind = text(&object["kind"]);
        let key = Key::new(object["metadata"]["namespace"].as_str(), &text(&object["metadata"]["name"]));
        self.route(object, &kind, &present, wanted).map_err(|why| {
            Error::Conversion(format!("cannot convert the {kind} {key} from {present} to {wanted}: {why}"))
        })
    }

    fn route(&self, mut object: Value, kind: &str, present: &str, wanted: &str) -> Result<Value, String> {
        if present == wanted {
            return Ok(object);
        }
        let spokes = || self.0.iter().filter(|spoke| spoke.hub.api.kind == kind);
        // The hub has no spoke.
        let spoke_of = |version: &str| match spokes().find(|spoke| spoke.version.api.api_version == version) {
            None if spokes().all(|spoke| spoke.hub.api.api_version != version) => {
                Err(format!("this release has no conversion for {version}"))
            }
            found => Ok(found),
        };
        if let Some(spoke) = spoke_of(present)? {
            object = step(object, &spoke.version, &spoke.hub)?;
        }
        if let Some(spoke) = spoke_of(wanted)? {
            object = step(object, &spoke.hub, &spoke.version)?;
        }
        Ok(object)
    }
}

pub(crate) fn crd_name(crd: &CustomResourceDefinition) -> String {
    format!("{}.{}", crd.spec.names.plural, crd.spec.group)
}

/// The metadata and the body.
fn split(object: Value) -> Result<(Value, Value), String> {
    let Value::Object(mut body) = object else { return Err("it is no object".to_owned()) };
    body.remove("apiVersion");
    body.remove("kind");
    let metadata = body.remove("metadata").filter(Value::is_object);
    Ok((metadata.unwrap_or_else(|| Value::Object(Default::default())), body.into()))
}

fn step(object: Value, from: &Version, to: &Version) -> Result<Value, String> {
    let (mut metadata, body) = split(object)?;
    let earlier = Remainder::take(&mut metadata, &to.api.version, &from.api.version);
    let body = from.without_nulls(body);
    let plain = to.without_nulls(from.convert(&metadata, &body)?);
    // Anybody who can write the object can write the annotations, so they must not make the object unreadable.
    let restored = earlier.map(|remainder| remainder.restore(plain.clone()));
    let attempt = restored.and_then(|restored| Some((to.convert(&metadata, &restored).ok()?, restored)));
    let (back, mut converted) = match attempt {
        Some(both) => both,
        None => (to.convert(&metadata, &plain).map_err(|why| format!("there is no way back: {why}"))?, plain),
    };
    Remainder::between(body, from.without_nulls(back)).put(
        &mut metadata,
        &from.api.version,
        &to.api.version,
    )?;
    converted["apiVersion"] = to.api.api_version.as_str().into();
    converted["kind"] = to.api.kind.as_str().into();
    converted["metadata"] = metadata;
    Ok(converted)
}

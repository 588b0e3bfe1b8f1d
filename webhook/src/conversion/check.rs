//! [`check_round_trips`], a property test with which users check that their conversion functions lose no field.

use std::fmt;

use proptest::{
    strategy::Strategy,
    test_runner::{Config, RngAlgorithm, TestCaseError, TestRng, TestRunner},
};
use remuda_generic::Kind;

use super::{
    Spoke, annotations_of, body_of, convert_once, metadata_of, preserved::PreservedFields,
    version::TypedVersion,
};
use crate::Error;

/// Checks a pair of conversions on seeded samples. The error has the smallest failing object, and the fields at fault.
///
/// An object from `versions` must survive a round trip through the hub by your functions alone, since handlers see only
/// what the hub holds. An object from `hubs` may rely on the annotations that preserve fields. Neither function may
/// fail or panic.
///
/// It needs the feature `proptest`.
pub fn check_round_trips<Other, Hub>(
    versions: impl Strategy<Value = Other>,
    hubs: impl Strategy<Value = Hub>,
) -> Result<(), Error>
where
    Other: Kind + fmt::Debug + TryFrom<Hub, Error: fmt::Display>,
    Hub: Kind + fmt::Debug + TryFrom<Other, Error: fmt::Display>,
{
    // Each of the two converts an object of its own version to the other.
    let Spoke { version, hub } = Spoke::new::<Other, Hub>();
    check(versions, &version, |object| {
        let metadata = metadata_of(object, annotations_of(object), &["managedFields"]);
        hub.convert(&metadata, &version.convert(&metadata, &body_of(object)?)?)
    })?;
    check(hubs, &hub, |object| body_of(convert_once(&convert_once(object, &hub, &version)?, &version, &hub)?))
}

/// Checks that `round_trip` returns each sample unchanged, apart from its kind and metadata.
fn check(
    objects: impl Strategy<Value: Kind>,
    version: &TypedVersion,
    round_trip: impl Fn(&str) -> Result<String, String>,
) -> Result<(), Error> {
    let compare = |object: String| {
        let returned = version.without_nulls(round_trip(&object)?);
        let changed = PreservedFields::between(&version.without_nulls(body_of(object)?), &returned).paths();
        if changed.is_empty() { Ok(()) } else { Err(format!("it changes {}", changed.join(", "))) }
    };
    let config = Config { failure_persistence: None, ..Config::default() };
    let mut runner = TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let result =
        runner.run(&objects, |object| compare(serde_json::to_string(&object)?).map_err(TestCaseError::fail));
    result.map_err(|error| {
        Error::Conversion(format!("a round trip from {} fails: {error}", version.api().version))
    })
}

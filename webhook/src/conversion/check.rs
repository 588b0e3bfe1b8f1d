//! A property test of a user's conversions.

use std::fmt;

use proptest::{
    strategy::Strategy,
    test_runner::{Config, RngAlgorithm, TestCaseError, TestRng, TestRunner},
};
use remuda_generic::Kind;

use super::{Spoke, annotations_of, body_of, metadata_of, remainder::Remainder, step, version::Version};
use crate::Error;

/// Checks a pair of conversions on seeded samples. The error has the smallest failing object, and the fields at fault.
///
/// An object of `versions` must come back from the hub by your functions alone, since handlers see only what the hub
/// holds. One of `hubs` must come back with the help of the annotations. Neither function may fail or panic.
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
    let Spoke { version, hub } = Spoke::new::<Other, Hub>();
    check(versions, &version, |object| {
        let metadata = metadata_of(object, annotations_of(object), &["managedFields"]);
        hub.convert(&metadata, &version.convert(&metadata, &body_of(object)?)?)
    })?;
    check(hubs, &hub, |object| body_of(step(&step(object, &hub, &version)?, &version, &hub)?))
}

/// `round_trip` gives the body that comes back.
fn check(
    objects: impl Strategy<Value: Kind>,
    version: &Version,
    round_trip: impl Fn(&str) -> Result<String, String>,
) -> Result<(), Error> {
    let compare = |object: String| {
        let returned = version.without_nulls(round_trip(&object)?);
        let changed = Remainder::between(&version.without_nulls(body_of(object)?), &returned).paths();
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

//! Tests of every crate against a real API server.

pub mod awkward;
pub mod replica;
pub mod unheard;

#[cfg(doctest)]
#[doc = include_str!("../../docs/testing-env.md")]
mod testing_env {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/apply.md")]
mod apply {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/guide.md")]
mod guide {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/from-go.md")]
mod from_go {}

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
mod readme {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/operating.md")]
mod operating {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/from-kube-runtime.md")]
mod from_kube_runtime {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/stages.md")]
mod stages {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/readiness.md")]
mod readiness {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/webhooks.md")]
mod webhooks {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/scope.md")]
mod scope {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/clusters.md")]
mod clusters {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/sharding.md")]
mod sharding {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/exploring.md")]
mod exploring {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/deploying.md")]
mod deploying {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/helm.md")]
mod helm {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/generating.md")]
mod generating {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/subresources.md")]
mod subresources {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/external.md")]
mod external {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/everyday.md")]
mod everyday {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/preview.md")]
mod preview {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/command-line.md")]
mod command_line {}

//! Admission and conversion webhooks, which issue their own certificates and register themselves with the API server.
//!
//! ```no_run
//! use k8s_openapi::api::core::v1::ConfigMap;
//! use remuda_generic::prelude::*;
//! use remuda_operator::Operator;
//! use remuda_webhook::{Certificates, Change, WebhookServer, Webhooks};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let factory = SharedControllerFactory::try_default().await?;
//! let webhooks = Webhooks::new("shop")
//!     .validate(async |change: Change<ConfigMap>| change.keep(|map| &map.binary_data, "binaryData"));
//! let endpoint = remuda_webhook::Endpoint::service("shop-system/shop:443")?;
//! let certificates = Certificates::secret("shop-system/shop-webhooks")?;
//! Operator::new(&factory)
//!     .webhooks(WebhookServer::new(webhooks, endpoint, certificates).listen(":9443"))
//!     .run(shutdown_signal())
//!     .await?;
//! # Ok(())
//! # }
//! ```

mod admission;
mod certificates;
mod client_certificate;
mod conversion;
mod endpoint;
mod error;
#[cfg(feature = "cli")]
mod flags;
mod http;
mod json;
mod maintainer;
mod merge;
mod metrics;
mod registrar;
mod registration;
mod server;
mod timings;
mod webhooks;

pub use admission::{Change, Operation, Refusal, Rule};
pub use certificates::Certificates;
pub use client_certificate::ClientCertificate;
#[cfg(feature = "proptest")]
pub use conversion::check_round_trips;
pub use endpoint::Endpoint;
pub use error::Error;
#[cfg(feature = "cli")]
pub use flags::WebhookFlags;
pub use registrar::withdraw;
pub use registration::Registration;
pub use server::WebhookServer;
pub use timings::Timings;
pub use webhooks::{Admitted, Webhooks};

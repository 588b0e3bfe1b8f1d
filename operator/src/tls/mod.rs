//! The TLS code that the metrics server and `remuda-webhook` share: certificates, their files, and the handshake.

mod acceptor;
mod files;
mod x509;

pub use acceptor::{CertificateResolver, acceptor, handshake};
pub use files::CertificateFiles;
pub use x509::{Certificate, ServingCert, date, now, provider};

//! Checks that the API server will accept the serving certificate in mounted files.

use std::collections::BTreeSet;

use remuda_operator::__private::{CertificateFiles, date, now};

use super::{Certificate, ServingCert};
use crate::Error;

/// Returns the serving certificate for `host`, and the CAs for the `caBundle`s.
pub(crate) fn check(
    files: &CertificateFiles,
    host: &str,
) -> Result<(ServingCert, BTreeSet<Certificate>), Error> {
    let failed = |cause: &str| Error::Files { folder: files.folder().to_owned(), cause: cause.to_owned() };
    let (serving, cas) = files.parse().map_err(failed)?;
    if !serving.leaf.is_for(host) {
        return Err(failed(&format!("tls.crt is not for {host}")));
    }
    for (name, certificate) in
        [("tls.crt", Some(&serving.leaf)), ("the CA in ca.crt", serving.issuer.as_ref())]
    {
        if let Some(invalid) = certificate.filter(|certificate| !certificate.is_valid()) {
            let fault = if now() < invalid.not_before { "is not valid yet" } else { "has expired" };
            let (start, end) = (date(invalid.not_before), date(invalid.not_after));
            return Err(failed(&format!(
                "{name} {fault} by this replica's clock; it lasts from {start} to {end}"
            )));
        }
    }
    Ok((serving, cas.into_iter().collect()))
}

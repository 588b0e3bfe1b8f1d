//! Generates a self-signed CA, and issues serving certificates with it. Keys are ECDSA P-256.

use std::time::Duration;

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, date_time_ymd,
};
use remuda_operator::__private::{Certificate, ServingCert, now};

use crate::Error;

/// Certificates are backdated by this many seconds, in case the API server's clock is behind.
const BACKDATED: i64 = 3600;
/// 200 years, in seconds. No date may pass the year 9999.
const LATEST_RENEWAL: i64 = 200 * 365 * 86_400;

#[derive(Clone)]
pub(super) struct Ca {
    pub certificate: Certificate,
    pub key_pem: String,
}

impl Ca {
    pub fn generate(validity: Validity) -> Result<Self, Error> {
        let key = KeyPair::generate().map_err(failed)?;
        // TLS clients find the issuer by name, so two CAs in one bundle need different names.
        let mut params =
            params(&format!("remuda-webhook-ca-{:016x}", fastrand::u64(..)), Vec::new(), validity)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        let certificate = Certificate::from_der(params.self_signed(&key).map_err(failed)?.der());
        Ok(Self {
            certificate: certificate.ok_or_else(|| failed("the generated CA is malformed"))?,
            key_pem: key.serialize_pem(),
        })
    }

    /// Finds the CA among `cas` that `key_pem` belongs to.
    pub fn find(cas: &[Certificate], key_pem: &[u8]) -> Option<Self> {
        let key_pem = str::from_utf8(key_pem).ok()?;
        let key = KeyPair::from_pem(key_pem).ok()?;
        let certificate = cas.iter().find(|ca| ca.has_public_key(key.public_key_raw()))?;
        Some(Self { certificate: certificate.clone(), key_pem: key_pem.to_owned() })
    }

    pub fn issue(&self, hosts: Vec<String>, validity: Validity) -> Result<ServingCert, Error> {
        let own_key = KeyPair::from_pem(&self.key_pem).map_err(|_| failed("the CA's key is malformed"))?;
        let issuer = Issuer::from_ca_cert_der(&self.certificate.der(), own_key).map_err(failed)?;
        let key = KeyPair::generate().map_err(failed)?;
        let mut params = params("remuda-webhook", hosts, validity)?;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let leaf = params.signed_by(&key, &issuer).map_err(failed)?.pem();
        let cas = std::slice::from_ref(&self.certificate);
        ServingCert::new(leaf.as_bytes(), key.serialize_pem().as_bytes(), cas).map_err(failed)
    }
}

/// The time at which a third of the certificate's life is left. No setting affects this, so all releases agree on it.
pub(super) fn renewal_time(certificate: &Certificate) -> i64 {
    let span = certificate.not_after - certificate.not_before;
    certificate.not_after - if span > BACKDATED { span - BACKDATED } else { span } / 3
}

/// When a certificate is issued, in seconds since 1970, and for how long.
#[derive(Clone, Copy)]
pub(super) struct Validity {
    start: i64,
    lifetime: Duration,
}

impl Validity {
    /// The validity of a certificate that replaces `predecessor`. It normally starts now.
    ///
    /// `earliest` is the time by the slowest known clock. If `predecessor` was not valid yet by then, a replica with a
    /// fast clock issued it. The new certificate then starts at `earliest` and is due for renewal no sooner than
    /// `predecessor`, so that both replicas accept it.
    pub fn after(predecessor: Option<&Certificate>, earliest: i64, lifetime: Duration) -> Self {
        let Some(early) = predecessor.filter(|certificate| earliest < certificate.not_before) else {
            return Self { start: now(), lifetime };
        };
        let until_due = (renewal_time(early).max(now()) - earliest).clamp(0, LATEST_RENEWAL).unsigned_abs();
        Self { start: earliest, lifetime: lifetime.max(Duration::from_secs(until_due * 3 / 2)) }
    }
}

fn params(name: &str, hosts: Vec<String>, validity: Validity) -> Result<CertificateParams, Error> {
    let mut params = CertificateParams::new(hosts).map_err(failed)?;
    params.distinguished_name.push(DnType::CommonName, name);
    let start = date_time_ymd(1970, 1, 1) + Duration::from_secs(validity.start.max(0).unsigned_abs());
    params.not_before = start - Duration::from_secs(BACKDATED.unsigned_abs());
    params.not_after = start + validity.lifetime;
    Ok(params)
}

fn failed(cause: impl ToString) -> Error {
    Error::Certificate(cause.to_string())
}

//! Makes a CA, and certificates with it. Keys are ECDSA P-256.

use std::time::Duration;

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, date_time_ymd,
};

use super::x509::{Certificate, Identity, now};
use crate::Error;

/// Certificates start this many seconds ago, for an API server whose clock is behind.
const BACKDATED: i64 = 3600;

#[derive(Clone)]
pub(super) struct Authority {
    pub certificate: Certificate,
    pub key_pem: String,
}

impl Authority {
    pub fn generate(lifetime: Duration) -> Result<Self, Error> {
        let key = KeyPair::generate().map_err(failed)?;
        // Verifiers look for the issuer by name, so CAs that overlap need different ones.
        let mut params =
            params(&format!("remuda-webhook-ca-{:016x}", fastrand::u64(..)), Vec::new(), lifetime)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        let certificate = Certificate::from_der(params.self_signed(&key).map_err(failed)?.der());
        Ok(Self {
            certificate: certificate.ok_or_else(|| failed("it is malformed"))?,
            key_pem: key.serialize_pem(),
        })
    }

    /// The one of `cas` whose key this is.
    pub fn find(cas: &[Certificate], key_pem: &[u8]) -> Option<Self> {
        let key_pem = str::from_utf8(key_pem).ok()?;
        let key = KeyPair::from_pem(key_pem).ok()?;
        let certificate = cas.iter().find(|ca| ca.has_public_key(key.public_key_raw()))?;
        Some(Self { certificate: certificate.clone(), key_pem: key_pem.to_owned() })
    }

    pub fn issue(&self, hosts: Vec<String>, lifetime: Duration) -> Result<Identity, Error> {
        let own_key = KeyPair::from_pem(&self.key_pem).map_err(|_| failed("the CA's key is malformed"))?;
        let issuer = Issuer::from_ca_cert_der(&self.certificate.der(), own_key).map_err(failed)?;
        let key = KeyPair::generate().map_err(failed)?;
        let mut params = params("remuda-webhook", hosts, lifetime)?;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let leaf = params.signed_by(&key, &issuer).map_err(failed)?.pem();
        let cas = std::slice::from_ref(&self.certificate);
        Identity::new(leaf.as_bytes(), key.serialize_pem().as_bytes(), cas).map_err(failed)
    }
}

/// When a third of its life is left. That depends on no setting, so all releases agree on it.
pub(super) fn renewal_time(certificate: &Certificate) -> i64 {
    let span = certificate.not_after - certificate.not_before;
    certificate.not_after - if span > BACKDATED { span - BACKDATED } else { span } / 3
}

fn params(name: &str, hosts: Vec<String>, lifetime: Duration) -> Result<CertificateParams, Error> {
    let mut params = CertificateParams::new(hosts).map_err(failed)?;
    params.distinguished_name.push(DnType::CommonName, name);
    let present = date_time_ymd(1970, 1, 1) + Duration::from_secs(now().unsigned_abs());
    params.not_before = present - Duration::from_secs(BACKDATED.unsigned_abs());
    params.not_after = present + lifetime;
    Ok(params)
}

fn failed(cause: impl ToString) -> Error {
    Error::Certificate(cause.to_string())
}

//! Parses and checks X.509 certificates and their keys. No error quotes its input, which may be a private key.

use std::{net::IpAddr, sync::Arc};

use pem::{EncodeConfig, LineEnding, Pem};
use rustls::{
    client::verify_server_name,
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    server::ParsedCertificate,
    sign::CertifiedKey,
};
use x509_parser::{certificate::X509Certificate, extensions::GeneralName, parse_x509_certificate};

/// The rustls provider that the program has installed, or else ring, which Remuda's client uses.
#[allow(deprecated, reason = "the other provider would bring a second cryptography library into the build")]
pub fn provider() -> Arc<CryptoProvider> {
    CryptoProvider::get_default().cloned().unwrap_or_else(|| Arc::new(ring::default_provider()))
}

/// Seconds since 1970.
pub fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

/// Converts seconds since 1970 to a time that a message can show.
pub fn date(seconds: i64) -> jiff::Timestamp {
    jiff::Timestamp::from_second(seconds).unwrap_or(jiff::Timestamp::MAX)
}

/// One certificate. Its times are seconds since 1970, and certificates sort from oldest to newest.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Certificate {
    pub not_before: i64,
    pub not_after: i64,
    der: Vec<u8>,
}

impl Certificate {
    pub fn from_der(der: &[u8]) -> Option<Self> {
        let (_, parsed) = parse_x509_certificate(der).ok()?;
        let not_before = parsed.validity().not_before.timestamp();
        let not_after = parsed.validity().not_after.timestamp();
        Some(Self { not_before, not_after, der: der.to_vec() })
    }

    /// All certificates in PEM text, or `None` if any of them is damaged.
    pub fn all_in(pem: &[u8]) -> Option<Vec<Self>> {
        CertificateDer::pem_slice_iter(without_bom(pem)).map(|der| Self::from_der(&der.ok()?)).collect()
    }

    pub fn pem<'a>(certificates: impl IntoIterator<Item = &'a Self>) -> Vec<u8> {
        let blocks = certificates.into_iter().map(|certificate| Pem::new("CERTIFICATE", &*certificate.der));
        let config = EncodeConfig::new().set_line_ending(LineEnding::LF);
        blocks.flat_map(|block| pem::encode_config(&block, config).into_bytes()).collect()
    }

    pub fn der(&self) -> CertificateDer<'_> {
        CertificateDer::from(&*self.der)
    }

    /// Whether the certificate is within its validity period, by this replica's clock.
    pub fn is_valid(&self) -> bool {
        (self.not_before..self.not_after).contains(&now())
    }

    pub fn is_signed_by(&self, issuer: &Self) -> bool {
        let both = self.parsed().zip(issuer.parsed());
        both.is_some_and(|(own, issuer)| own.verify_signature(Some(issuer.public_key())).is_ok())
    }

    pub fn has_public_key(&self, key: &[u8]) -> bool {
        self.parsed().is_some_and(|parsed| *parsed.public_key().subject_public_key.data == *key)
    }

    pub fn is_for(&self, host: &str) -> bool {
        let der = self.der();
        let both = ParsedCertificate::try_from(&der).ok().zip(ServerName::try_from(host).ok());
        both.is_some_and(|(parsed, name)| verify_server_name(&parsed, &name).is_ok())
    }

    /// Whether `name` is the subject's only common name.
    pub fn has_common_name(&self, name: &str) -> bool {
        let is_named = |parsed: X509Certificate<'_>| {
            parsed.subject().iter_common_name().map(|found| found.as_str().ok()).eq([Some(name)])
        };
        self.parsed().is_some_and(is_named)
    }

    /// The DNS names and IP addresses among the subject alternative names.
    pub fn hosts(&self) -> Vec<String> {
        let Some(parsed) = self.parsed() else { return Vec::new() };
        let Ok(Some(names)) = parsed.subject_alternative_name() else { return Vec::new() };
        let host = |name: &GeneralName| match *name {
            GeneralName::DNSName(name) => Some(name.to_owned()),
            GeneralName::IPAddress(bytes) => {
                let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
                Some(v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()?.to_string())
            }
            _ => None,
        };
        names.value.general_names.iter().filter_map(host).collect()
    }

    fn parsed(&self) -> Option<X509Certificate<'_>> {
        parse_x509_certificate(&self.der).ok().map(|(_, parsed)| parsed)
    }
}

/// A certificate with its key, ready to be served.
#[derive(Clone)]
pub struct ServingCert {
    pub leaf: Certificate,
    /// The CA that each `caBundle` needs for this certificate. `None` if another tool fills in the bundles.
    pub issuer: Option<Certificate>,
    pub key_pem: Vec<u8>,
    pub certified: Arc<CertifiedKey>,
}

impl ServingCert {
    /// Unless `cas` is empty, one of them must have signed the chain.
    pub fn new(chain_pem: &[u8], key_pem: &[u8], cas: &[Certificate]) -> Result<Self, &'static str> {
        let chain = Certificate::all_in(chain_pem).unwrap_or_default();
        let leaf = chain.first().ok_or("tls.crt holds no whole PEM certificate")?.clone();
        let key = PrivateKeyDer::from_pem_slice(without_bom(key_pem))
            .map_err(|_| "tls.key holds no whole, unencrypted PEM key")?;
        let ders = chain.iter().map(|link| link.der().into_owned()).collect();
        let certified = CertifiedKey::from_der(ders, key, &provider())
            .map_err(|_| "tls.key is not the key of tls.crt, or its algorithm is not supported")?;
        // A CA that was renewed with its key may be there twice.
        let issuers = cas.iter().filter(|ca| chain.iter().any(|link| link == *ca || link.is_signed_by(ca)));
        let issuer = issuers.min_by_key(|ca| !ca.is_valid());
        if issuer.is_none() && !cas.is_empty() {
            return Err("no CA in ca.crt has signed tls.crt");
        }
        Ok(Self { leaf, issuer: issuer.cloned(), key_pem: key_pem.to_vec(), certified: Arc::new(certified) })
    }

    /// Whether the certificate and its CA are both valid by this replica's clock.
    pub fn is_valid(&self) -> bool {
        self.leaf.is_valid() && self.issuer.as_ref().is_none_or(Certificate::is_valid)
    }
}

pub(super) fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

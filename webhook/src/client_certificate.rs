//! [`ClientCertificate`], and the check of a caller's certificate in the TLS handshake.

use std::{fs, path::PathBuf, sync::Arc};

use parking_lot::Mutex;
use remuda_operator::__private::{Certificate, provider};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, RootCertStore, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    pki_types::{CertificateDer, UnixTime},
    server::{
        WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
};

use crate::Error;

/// The certificate that the API server must present to the webhooks. See
/// [`WebhookServer::require_client_certificate`](crate::WebhookServer::require_client_certificate).
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct ClientCertificate {
    ca: CaSource,
    common_name: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum CaSource {
    Pem(Vec<u8>),
    File(PathBuf),
}

impl ClientCertificate {
    /// Any client certificate that one of the CAs in `pem` has signed.
    pub fn signed_by(pem: impl Into<Vec<u8>>) -> Self {
        Self { ca: CaSource::Pem(pem.into()), common_name: None }
    }

    /// Any client certificate that one of the CAs in a PEM file has signed. A change to the file holds for each later
    /// connection.
    pub fn signed_by_file(path: impl Into<PathBuf>) -> Self {
        Self { ca: CaSource::File(path.into()), common_name: None }
    }

    /// Only a certificate whose subject has this common name. Set it if the CA signs for other clients too.
    pub fn common_name(self, name: &str) -> Self {
        Self { common_name: Some(name.to_owned()), ..self }
    }

    pub(crate) fn file(&self) -> Option<PathBuf> {
        if let CaSource::File(path) = &self.ca { Some(path.clone()) } else { None }
    }

    /// Unless the certificate `is_mandatory`, a caller may also present none.
    pub(crate) fn verifier(&self, is_mandatory: bool) -> Result<Arc<dyn ClientCertVerifier>, Error> {
        let pem = self.ca.read();
        let chains = self.ca.parse(&pem)?;
        Ok(Arc::new(Verifier { required: self.clone(), is_mandatory, last: Mutex::new((pem, chains)) }))
    }
}

/// PEM text, or why it cannot be read.
type Contents = Result<Vec<u8>, String>;

impl CaSource {
    fn read(&self) -> Contents {
        match self {
            Self::Pem(pem) => Ok(pem.clone()),
            Self::File(path) => fs::read(path).map_err(|error| error.to_string()),
        }
    }

    fn parse(&self, pem: &Contents) -> Result<Arc<dyn ClientCertVerifier>, Error> {
        let failed = |cause: &str| {
            let place =
                if let Self::File(path) = self { format!(" in {}", path.display()) } else { String::new() };
            Error::Invalid(format!("cannot use the CA for client certificates{place}: {cause}"))
        };
        let cas =
            Certificate::all_in(pem.as_ref().map_err(|cause| failed(cause))?).filter(|cas| !cas.is_empty());
        let mut roots = RootCertStore::empty();
        for ca in cas.ok_or_else(|| failed("it is damaged, or holds no PEM certificate"))? {
            roots.add(ca.der()).map_err(|error| failed(&error.to_string()))?;
        }
        let builder = WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider());
        builder.build().map_err(|error| failed(&error.to_string()))
    }
}

#[derive(Debug)]
struct Verifier {
    required: ClientCertificate,
    is_mandatory: bool,
    /// What was last read, and rustls' verifier for the last CAs that were usable.
    last: Mutex<(Contents, Arc<dyn ClientCertVerifier>)>,
}

impl Verifier {
    fn current(&self) -> Arc<dyn ClientCertVerifier> {
        self.last.lock().1.clone()
    }

    fn reload(&self) {
        let mut last = self.last.lock();
        let pem = self.required.ca.read();
        if pem != last.0 {
            match self.required.ca.parse(&pem) {
                Ok(chains) => last.1 = chains,
                Err(error) => tracing::warn!("the webhooks keep trusting the last usable CA: {error}"),
            }
            last.0 = pem;
        }
    }
}

impl ClientCertVerifier for Verifier {
    fn client_auth_mandatory(&self) -> bool {
        self.is_mandatory
    }

    /// The CAs may change, so none is named. A client then presents the certificate that it has.
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        self.reload();
        let verified = self.current().verify_client_cert(leaf, intermediates, now)?;
        let is_named = |name| Certificate::from_der(leaf).is_some_and(|leaf| leaf.has_common_name(name));
        match self.required.common_name.as_deref().is_none_or(is_named) {
            true => Ok(verified),
            false => Err(CertificateError::NotValidForName.into()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.current().verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.current().verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.current().supported_verify_schemes()
    }
}

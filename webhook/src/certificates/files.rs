//! Loads the serving certificate from mounted files, and polls them for changes. Each poll opens them by path, because
//! the kubelet updates a mounted Secret by swapping a symlink.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::time::{Instant, sleep_until};

use super::x509::{Certificate, ServingCert, date, now, without_bom};
use crate::Error;

const POLL: Duration = Duration::from_millis(500);

/// `tls.crt`, `tls.key` and `ca.crt`, or why they cannot be read.
type Contents = Result<[Vec<u8>; 3], String>;

pub(crate) struct Files {
    folder: PathBuf,
    host: String,
    contents: Contents,
    /// What the last poll read. It is kept here, because `changed` is often cancelled between two polls.
    polled: Option<Contents>,
    next_poll: Instant,
}

impl Files {
    pub fn open(folder: PathBuf, host: String) -> Self {
        Self { contents: read(&folder), folder, host, polled: None, next_poll: Instant::now() + POLL }
    }

    /// Checks the files, and returns the serving certificate and the CAs for the `caBundle`s.
    pub fn parse(&self) -> Result<(ServingCert, BTreeSet<Certificate>), Error> {
        let failed = |cause: &str| Error::Files { folder: self.folder.clone(), cause: cause.to_owned() };
        let [chain, key, ca_pem] = self.contents.as_ref().map_err(|cause| failed(cause))?;
        let cas = Certificate::all_in(ca_pem).filter(|cas| !cas.is_empty() || is_blank(ca_pem));
        let cas = cas.ok_or_else(|| failed("ca.crt is damaged, or is not PEM"))?;
        let serving = ServingCert::new(chain, key, &cas).map_err(failed)?;
        if !serving.leaf.is_for(&self.host) {
            return Err(failed(&format!("tls.crt is not for {}", self.host)));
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

    /// Waits until the files have changed and two polls in a row agree, so that a half-written file is never used.
    pub async fn changed(&mut self) {
        loop {
            sleep_until(self.next_poll).await;
            self.next_poll = Instant::now() + POLL;
            let contents = read(&self.folder);
            if contents != self.contents && self.polled.as_ref() == Some(&contents) {
                self.contents = contents;
                return;
            }
            self.polled = Some(contents);
        }
    }
}

fn read(folder: &Path) -> Contents {
    let file = |name: &str| match fs::read(folder.join(name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && name == "ca.crt" => Ok(Vec::new()),
        other => other.map_err(|error| format!("cannot read {name}: {error}")),
    };
    Ok([file("tls.crt")?, file("tls.key")?, file("ca.crt")?])
}

/// Some issuers write an empty `ca.crt`.
fn is_blank(contents: &[u8]) -> bool {
    without_bom(contents).trim_ascii().is_empty()
}

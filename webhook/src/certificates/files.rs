//! Mounted certificate files. They are read by path each time, which follows the kubelet's swap of a symlink.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::time::{Instant, sleep_until};

use super::x509::{Certificate, Identity, date, now, without_bom};
use crate::Error;

const POLL: Duration = Duration::from_millis(500);

pub(crate) struct Files {
    folder: PathBuf,
    host: String,
    text: Result<Text, String>,
    /// The last poll. It is kept here, since the wait for a change is often cancelled.
    polled: Option<Result<Text, String>>,
    next_poll: Instant,
}

#[derive(PartialEq)]
struct Text {
    chain: Vec<u8>,
    key: Vec<u8>,
    cas: Vec<u8>,
}

impl Files {
    pub fn open(folder: PathBuf, host: String) -> Self {
        Self { text: read(&folder), folder, host, polled: None, next_poll: Instant::now() + POLL }
    }

    /// The identity, and the CAs to publish.
    pub fn parse(&self) -> Result<(Identity, BTreeSet<Certificate>), Error> {
        let failed = |cause: &str| Error::Files { folder: self.folder.clone(), cause: cause.to_owned() };
        let text = self.text.as_ref().map_err(|cause| failed(cause))?;
        let cas = Certificate::all_in(&text.cas).filter(|cas| !cas.is_empty() || is_blank(&text.cas));
        let cas = cas.ok_or_else(|| failed("ca.crt is damaged, or is not PEM"))?;
        let identity = Identity::new(&text.chain, &text.key, &cas).map_err(failed)?;
        if !identity.leaf.is_for(&self.host) {
            return Err(failed(&format!("tls.crt is not for {}", self.host)));
        }
        for (name, certificate) in
            [("tls.crt", Some(&identity.leaf)), ("the CA in ca.crt", identity.issuer.as_ref())]
        {
            if let Some(invalid) = certificate.filter(|certificate| !certificate.is_valid()) {
                let fault = if now() < invalid.not_before { "is not valid yet" } else { "has expired" };
                let (start, end) = (date(invalid.not_before), date(invalid.not_after));
                return Err(failed(&format!(
                    "{name} {fault} by this replica's clock; it lasts from {start} to {end}"
                )));
            }
        }
        Ok((identity, cas.into_iter().collect()))
    }

    /// Waits until the files differ and have stood still for one poll, so that none is taken while it is written.
    pub async fn changed(&mut self) {
        loop {
            sleep_until(self.next_poll).await;
            self.next_poll = Instant::now() + POLL;
            let text = read(&self.folder);
            if text != self.text && self.polled.as_ref() == Some(&text) {
                self.text = text;
                return;
            }
            self.polled = Some(text);
        }
    }
}

fn read(folder: &Path) -> Result<Text, String> {
    let file = |name: &str| match fs::read(folder.join(name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && name == "ca.crt" => Ok(Vec::new()),
        other => other.map_err(|error| format!("cannot read {name}: {error}")),
    };
    Ok(Text { chain: file("tls.crt")?, key: file("tls.key")?, cas: file("ca.crt")? })
}

/// Some issuers write an empty `ca.crt`.
fn is_blank(text: &[u8]) -> bool {
    without_bom(text).trim_ascii().is_empty()
}

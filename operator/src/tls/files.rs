//! Loads the serving certificate from mounted files, and polls them for changes. Each poll opens them by path, because
//! the kubelet updates a mounted Secret by swapping a symlink.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::time::{Instant, sleep_until};

use super::x509::{Certificate, ServingCert, without_bom};

const POLL: Duration = Duration::from_millis(500);

/// `tls.crt`, `tls.key` and `ca.crt`, or why they cannot be read.
type Contents = Result<[Vec<u8>; 3], String>;

pub struct CertificateFiles {
    folder: PathBuf,
    contents: Contents,
    /// What the last poll read. It is kept here, because `changed` is often cancelled between two polls.
    polled: Option<Contents>,
    next_poll: Instant,
}

impl CertificateFiles {
    pub fn open(folder: PathBuf) -> Self {
        Self { contents: read(&folder), folder, polled: None, next_poll: Instant::now() + POLL }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Returns the serving certificate and the CAs in `ca.crt`, or what is wrong with the files.
    pub fn parse(&self) -> Result<(ServingCert, Vec<Certificate>), &str> {
        let [chain, key, ca_pem] = self.contents.as_ref().map_err(String::as_str)?;
        let cas = Certificate::all_in(ca_pem).filter(|cas| !cas.is_empty() || is_blank(ca_pem));
        let cas = cas.ok_or("ca.crt is damaged, or is not PEM")?;
        Ok((ServingCert::new(chain, key, &cas)?, cas))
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

use std::{
    fs::File,
    io::{Read, Write},
    path::Path,
    time::{Duration, Instant},
};

use sha2::{Digest, Sha256};
use ureq::tls::{RootCerts, TlsConfig};

use super::{Package, report};
use crate::{Error, Result, error::Context};

/// The largest pinned package has 62 MB.
const SIZE_LIMIT: u64 = 512 << 20;
const SILENCE_LIMIT: Duration = Duration::from_secs(60);
const REPORT_EVERY: Duration = Duration::from_secs(2);

/// Downloads a package to `path` and verifies its checksum.
pub(super) fn fetch(channel: &str, package: &Package<'_>, path: &Path) -> Result<()> {
    let name = package.file_name();
    let failed = |cause| Error::Download { package: name.clone(), cause };
    let writing = format!("write {}", path.display());

    report(format_args!("downloading {name}"));
    let url = format!("{}/{}/{name}", channel.trim_end_matches('/'), package.subdir);
    let body = agent().get(url).call().map_err(|error| failed(error.into()))?.into_body();
    let total = body.content_length().map(|bytes| format!(" of {}", bytes / 1_000_000)).unwrap_or_default();
    let mut body = body.into_with_config().limit(SIZE_LIMIT).reader();

    let mut file = File::create(path).cannot(&writing)?;
    let (mut digest, mut buffer) = (Sha256::new(), vec![0; 1 << 16]);
    let (mut received, mut reported) = (0, Instant::now());
    loop {
        let length = body.read(&mut buffer).map_err(|error| failed(error.into()))?;
        if length == 0 {
            break;
        }
        digest.update(&buffer[..length]);
        file.write_all(&buffer[..length]).cannot(&writing)?;
        received += length;
        if reported.elapsed() > REPORT_EVERY {
            report(format_args!("  {}{total} MB", received / 1_000_000));
            reported = Instant::now();
        }
    }

    let actual = hex::encode(digest.finalize());
    if actual != package.sha256 {
        return Err(Error::Checksum { package: name, expected: package.sha256.to_owned(), actual });
    }
    Ok(())
}

fn agent() -> ureq::Agent {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(crate::credentials::cryptography())
        .build();
    ureq::Agent::config_builder()
        .tls_config(tls)
        .timeout_resolve(Some(SILENCE_LIMIT))
        .timeout_connect(Some(SILENCE_LIMIT))
        .timeout_per_read(Some(SILENCE_LIMIT))
        .build()
        .into()
}

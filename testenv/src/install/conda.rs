//! Installs a prebuilt etcd or Kubernetes control plane: downloads a conda-forge package, verifies its checksum, and unpacks its programs.

use std::{
    fs::File,
    io::{self, Cursor, Read},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use rattler_conda_types::{Channel, ChannelConfig};
use sha2::{Digest, Sha256};
use ureq::tls::{RootCerts, TlsConfig};

use super::cache::{REPORT_EVERY, install_once, report};
use crate::{Error, Result, error::Context};

/// conda's name for x86-64 Linux, the only platform that has the packages.
const SUBDIR: &str = "linux-64";
/// The largest pinned package has 62 MB.
const SIZE_LIMIT: u64 = 512 << 20;
const SILENCE_LIMIT: Duration = Duration::from_secs(60);

/// A pinned conda package.
pub(super) struct Package<'a> {
    /// The file name, which ends in `.conda` or `.tar.bz2`.
    pub file: &'a str,
    /// What `sha256sum` prints for the file.
    pub sha256: &'a str,
    /// The programs to take from the package's `bin` folder.
    pub programs: &'a [&'a str],
}

/// The URL of conda-forge, or of the mirror that `REMUDA_TESTENV_CHANNEL` names.
pub(super) fn channel() -> String {
    std::env::var("REMUDA_TESTENV_CHANNEL").ok().filter(|url| !url.is_empty()).unwrap_or_else(|| {
        let config = ChannelConfig::default_with_root_dir(PathBuf::new());
        Channel::from_name("conda-forge", &config).base_url.to_string()
    })
}

impl Package<'_> {
    /// Returns the folder under `cache` that holds the programs, and downloads them first if they are missing.
    pub(super) fn install(&self, cache: &Path, channel: &str) -> Result<PathBuf> {
        let name = self.file.trim_end_matches(".conda").trim_end_matches(".tar.bz2");
        install_once(&cache.join(SUBDIR), name, self.programs, |scratch, _| {
            report(&format!("downloading {}", self.file));
            let package = self.file.to_owned();
            let archive = download(&format!("{}/{SUBDIR}/{package}", channel.trim_end_matches('/')))
                .map_err(|cause| Error::Download { package: package.clone(), cause: cause.into() })?;
            let actual = hex::encode(Sha256::digest(&archive));
            if actual != self.sha256 {
                return Err(Error::Checksum { package, expected: self.sha256.to_owned(), actual });
            }
            self.unpack(name, &archive, &scratch.join("bin")).cannot(format!("unpack {package}"))
        })
    }

    /// Writes the programs, and nothing else from the archive, into `folder`.
    fn unpack(&self, name: &str, archive: &[u8], folder: &Path) -> io::Result<()> {
        let mut zip;
        let tar: Box<dyn Read> = if self.file.ends_with(".conda") {
            zip = zip::ZipArchive::new(Cursor::new(archive))?;
            Box::new(zstd::Decoder::new(zip.by_name(&format!("pkg-{name}.tar.zst"))?)?)
        } else {
            Box::new(bzip2::read::MultiBzDecoder::new(archive))
        };
        let mut missing = self.programs.to_vec();
        for entry in tar::Archive::new(tar).entries()? {
            let mut entry = entry?;
            let path = entry.path()?;
            if let Some(index) = missing.iter().position(|program| path == Path::new("bin").join(program)) {
                let target = folder.join(missing.swap_remove(index));
                io::copy(
                    &mut entry,
                    &mut File::options().write(true).create_new(true).mode(0o755).open(target)?,
                )?;
            }
            if missing.is_empty() {
                return Ok(());
            }
        }
        Err(io::Error::other(format!("the package lacks {}", missing.join(" and "))))
    }
}

fn download(url: &str) -> Result<Vec<u8>, ureq::Error> {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(crate::credentials::crypto_provider());
    let agent = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .timeout_resolve(Some(SILENCE_LIMIT))
        .timeout_connect(Some(SILENCE_LIMIT))
        .timeout_per_read(Some(SILENCE_LIMIT));
    let body = agent.build().new_agent().get(url).call()?.into_body();
    let total = body.content_length().map(|bytes| format!(" of {}", bytes / 1_000_000)).unwrap_or_default();
    let mut body = body.into_with_config().limit(SIZE_LIMIT).reader();
    let (mut archive, mut reported) = (Vec::new(), Instant::now());
    while body.by_ref().take(1 << 16).read_to_end(&mut archive)? > 0 {
        if reported.elapsed() > REPORT_EVERY {
            report(&format!("  {}{total} MB", archive.len() / 1_000_000));
            reported = Instant::now();
        }
    }
    Ok(archive)
}

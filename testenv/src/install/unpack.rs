use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use super::{Format, Package};

/// Writes the package's programs, and nothing else that the archive holds, into `folder`.
pub(super) fn programs(package: &Package<'_>, archive: &Path, folder: &Path) -> io::Result<()> {
    let archive = File::open(archive)?;
    match package.format {
        Format::TarBz2 => from_tar(bzip2::read::MultiBzDecoder::new(archive), package.programs, folder),
        Format::Conda => {
            let mut zip = zip::ZipArchive::new(archive)?;
            let payload = zip.by_name(&format!("pkg-{}.tar.zst", package.stem))?;
            from_tar(zstd::Decoder::new(payload)?, package.programs, folder)
        }
    }
}

fn from_tar(tar: impl Read, programs: &[&str], folder: &Path) -> io::Result<()> {
    let mut missing = programs.to_vec();
    for entry in tar::Archive::new(tar).entries()? {
        let mut entry = entry?;
        let path = entry.path()?;
        let Some(index) = missing.iter().position(|program| path == Path::new("bin").join(program)) else {
            continue;
        };
        let target = folder.join(missing.swap_remove(index));
        let mut file = File::options().write(true).create_new(true).mode(0o755).open(target)?;
        io::copy(&mut entry, &mut file)?;
        // Otherwise a power cut could leave an empty program that passes for installed.
        file.sync_all()?;
        if missing.is_empty() {
            return Ok(());
        }
    }
    Err(io::Error::other(format!("the package lacks {}", missing.join(" and "))))
}

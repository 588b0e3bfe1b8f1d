//! Adds programs to the cache folder once, even when several processes try at the same time or one is killed halfway.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use crate::{Result, error::Context};

/// How often a download or a build reports its progress.
pub(super) const REPORT_EVERY: Duration = Duration::from_secs(5);

/// Returns the folder `parent/name`, which holds `programs`.
///
/// If a program is missing, `produce` gets a scratch folder and the locked lock file, and must write the programs
/// into the scratch folder's `bin`. That folder is then renamed, so an installation is either complete or absent.
pub(super) fn install_once(
    parent: &Path,
    name: &str,
    programs: &[&str],
    produce: impl FnOnce(&Path, &File) -> Result<()>,
) -> Result<PathBuf> {
    let target = parent.join(name);
    let is_installed = || programs.iter().all(|program| target.join(program).is_file());
    if is_installed() {
        return Ok(target);
    }
    let action = format!("install {name} into {}", parent.display());
    let lock = lock(parent).cannot(&action)?;
    if is_installed() {
        return Ok(target);
    }

    // Every attempt uses the same name, so that the next attempt clears what a killed one left.
    let scratch = parent.join("partial");
    let bin = scratch.join("bin");
    remove(&scratch).and_then(|()| fs::create_dir_all(&bin)).cannot(&action)?;
    let outcome = produce(&scratch, &lock).and_then(|()| {
        // Without the sync, a power cut could leave an empty program that counts as installed.
        programs.iter().try_for_each(|program| File::open(bin.join(program))?.sync_all()).cannot(&action)?;
        remove(&target).and_then(|()| fs::rename(&bin, &target)).cannot(&action)
    });
    let _ = remove(&scratch);
    outcome.inspect(|()| report(&format!("installed {}", target.display()))).map(|()| target)
}

/// Waits for the folder's lock, which the kernel releases when its holder dies.
fn lock(folder: &Path) -> io::Result<File> {
    fs::create_dir_all(folder)?;
    let file = File::create(folder.join("lock"))?;
    if file.try_lock().is_err() {
        report(&format!("waiting for another installation into {}", folder.display()));
        file.lock()?;
    }
    Ok(file)
}

fn remove(folder: &Path) -> io::Result<()> {
    if folder.exists() { fs::remove_dir_all(folder) } else { Ok(()) }
}

/// Writes straight to standard error, because the test harness would capture `eprintln!`.
pub(super) fn report(progress: &str) {
    if !cfg!(test) {
        let _ = io::stderr().write_all(format!("remuda-testenv: {progress}\n").as_bytes());
    }
}

//! File access that cannot leave the root. Below the root each call takes one plain name, and follows no symlink.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::fd::OwnedFd,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use rustix::{
    fs::{self, AtFlags, Dir, FileType, Mode, OFlags},
    io::Errno,
};

/// A file is written under this name, and then renamed.
const INCOMING: &str = ".incoming";
/// More than an object can hold, so a file that is cut here differs from any wanted text.
const LONGEST_READ: u64 = 16 << 20;

/// A folder directly under the root. Only one at a time may write to it.
pub struct Folder {
    name: &'static str,
    handle: OwnedFd,
}

impl Folder {
    /// Makes the folder if it is missing.
    pub fn open(root: &Path, name: &'static str) -> Result<Self> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = fs::open(root, flags, Mode::empty()).context("cannot open the root folder")?;
        let handle = match fs::mkdirat(&root, name, Mode::from_raw_mode(0o755)) {
            Ok(()) | Err(Errno::EXIST) => fs::openat(&root, name, flags | OFlags::NOFOLLOW, Mode::empty()),
            Err(error) => Err(error),
        };
        Ok(Self {
            name,
            handle: handle.with_context(|| format!("cannot use {name}, which must be a real folder"))?,
        })
    }

    /// The names in the folder that this type accepts.
    pub fn names(&self) -> Result<Vec<String>> {
        let entries = Dir::read_from(&self.handle).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let entries = entries.with_context(|| format!("cannot list {}", self.name))?;
        let names = entries.iter().filter_map(|entry| entry.file_name().to_str().ok());
        Ok(names.filter(|name| check(name).is_ok()).map(str::to_owned).collect())
    }

    /// Whether anything has this name, even a dangling symlink.
    pub fn has(&self, name: &str) -> Result<bool> {
        self.act("inspect", name, || Ok(self.type_of(name)?.is_some()))
    }

    /// The bytes of a regular file. `None` for anything else.
    pub fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.act("read", name, || {
            if self.type_of(name)? != Some(FileType::RegularFile) {
                return Ok(None);
            }
            let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let (file, mut bytes) =
                (File::from(fs::openat(&self.handle, name, flags, Mode::empty())?), Vec::new());
            file.take(LONGEST_READ).read_to_end(&mut bytes)?;
            Ok(Some(bytes))
        })
    }

    /// Whether the name is a regular file with this text.
    pub fn holds(&self, name: &str, text: &str) -> Result<bool> {
        Ok(self.read(name)?.is_some_and(|bytes| bytes == text.as_bytes()))
    }

    /// Puts a file that only its owner can read in the name's place, in one step, unless it is already there.
    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        if self.holds(name, text)? {
            return Ok(());
        }
        self.act("write", name, || {
            self.unlink(INCOMING)?;
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let mut file = File::from(fs::openat(&self.handle, INCOMING, flags, Mode::RUSR | Mode::WUSR)?);
            file.write_all(text.as_bytes())?;
            file.sync_all()?;
            fs::renameat(&self.handle, INCOMING, &self.handle, name)?;
            Ok(fs::fsync(&self.handle)?)
        })
    }

    /// Removes the name, if it is there.
    pub fn remove(&self, name: &str) -> Result<()> {
        self.act("remove", name, || self.unlink(name))
    }

    fn act<T>(&self, verb: &str, name: &str, act: impl FnOnce() -> io::Result<T>) -> Result<T> {
        check(name)?;
        act().with_context(|| format!("cannot {verb} {}/{name}", self.name))
    }

    fn type_of(&self, name: &str) -> io::Result<Option<FileType>> {
        match fs::statat(&self.handle, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            stat => Ok(Some(FileType::from_raw_mode(stat?.st_mode))),
        }
    }

    fn unlink(&self, name: &str) -> io::Result<()> {
        match fs::unlinkat(&self.handle, name, AtFlags::empty()) {
            Err(Errno::NOENT) => Ok(()),
            outcome => Ok(outcome?),
        }
    }
}

fn check(name: &str) -> Result<()> {
    let plain = !name.starts_with('.') && !name.contains(|letter: char| letter == '/' || letter.is_control());
    ensure!(
        plain && (1..=255).contains(&name.len()),
        "the file name must have 1 to 255 bytes, no leading dot, no slash and no control character"
    );
    Ok(())
}

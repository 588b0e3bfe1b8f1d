//! The CloudInits' files, and the record of whose each is. The record is on disk, so that a file is still found after
//! its CloudInit was renamed or deleted while the agent was down.

use std::path::Path;

use anyhow::{Result, ensure};

use super::folder::Folder;

pub struct Oem {
    files: Folder,
    owners: Folder,
}

impl Oem {
    pub fn open(root: &Path) -> Result<Self> {
        Ok(Self { files: Folder::open(root, "oem")?, owners: Folder::open(root, "owners")? })
    }

    pub fn owner_of(&self, filename: &str) -> Result<Option<String>> {
        Ok(self.owners.read(filename)?.and_then(|owner| String::from_utf8(owner).ok()))
    }

    /// Each file name with its owner.
    pub fn claims(&self) -> Result<Vec<(String, String)>> {
        let claims = self.owners.names()?.into_iter();
        claims.filter_map(|name| self.owner_of(&name).transpose().map(|owner| Ok((name, owner?)))).collect()
    }

    /// Makes this the owner's only file. One that the agent did not write is taken over only if nothing is lost.
    pub fn keep(&self, owner: &str, filename: &str, contents: &str) -> Result<()> {
        let foreign = self.owner_of(filename)?.is_none() && self.files.has(filename)?;
        ensure!(
            !foreign || self.files.holds(filename, contents)?,
            "oem/{filename} exists and this agent did not write it; remove it, or choose another name"
        );
        self.owners.write(filename, owner)?;
        self.files.write(filename, contents)?;
        self.release(owner, Some(filename))
    }

    /// Removes the owner's files.
    pub fn release(&self, owner: &str, except: Option<&str>) -> Result<()> {
        for (filename, holder) in self.claims()? {
            if holder == owner && Some(&*filename) != except {
                self.files.remove(&filename)?;
                self.owners.remove(&filename)?;
            }
        }
        Ok(())
    }

    /// `None` if the owner has no such file, and otherwise whether it holds `contents`.
    pub fn in_sync(&self, owner: &str, filename: &str, contents: &str) -> Result<Option<bool>> {
        if self.owner_of(filename)?.as_deref() != Some(owner) || !self.files.has(filename)? {
            return Ok(None);
        }
        self.files.holds(filename, contents).map(Some)
    }
}

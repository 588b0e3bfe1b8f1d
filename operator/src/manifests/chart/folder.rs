//! Writes a chart's files into a folder, and replaces only files that an earlier write left there unchanged.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, ErrorKind},
    path::Path,
};

use sha2::{Digest, Sha256};

/// The file that names the chart, and lists the digest and the path of each file that was written.
const RECORD: &str = ".remuda-chart";
/// The only folder in a chart.
pub(super) const TEMPLATES: &str = "templates";

/// The text of each file by its path in the chart.
pub(super) type Files = BTreeMap<String, String>;

/// Checks every file before it changes any.
pub(super) fn write(folder: &Path, chart: &str, files: &Files) -> io::Result<()> {
    if folder.as_os_str().is_empty() {
        return Err(io::Error::other("the folder's name is empty"));
    }
    let heading =
        format!("# The files that were written for the chart {chart}. A later write replaces only these.");
    let record = read(folder, RECORD)?.unwrap_or_default();
    let is_empty = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => true,
        entries => entries?.next().is_none(),
    };
    if !is_empty && record.lines().next() != Some(&heading) {
        let why =
            format!("it is not empty, and holds no chart that was written for {chart}; name a new folder");
        return Err(io::Error::other(why));
    }
    if folder.join(TEMPLATES).is_symlink() {
        return Err(io::Error::other(format!("{TEMPLATES} is a symbolic link; name a new folder")));
    }

    let recorded: BTreeMap<_, _> = record
        .lines()
        .skip(1)
        .filter_map(|line| line.split_once("  "))
        .map(|(digest, path)| (path, digest))
        .collect();
    let is_template = |path: &str| Path::new(path).parent() == Some(TEMPLATES.as_ref());
    let stale: Vec<_> =
        recorded.keys().copied().filter(|path| is_template(path) && !files.contains_key(*path)).collect();
    for path in files.keys().map(String::as_str).chain(stale.iter().copied()) {
        if let Some(found) = read(folder, path)?
            && files.get(path) != Some(&found)
            && recorded.get(path) != Some(&&*digest(&found))
        {
            let advice = "move it out of the folder, and make the change in the program or in a values file of your own";
            return Err(io::Error::other(format!("{path} has changes that would be lost; {advice}")));
        }
    }

    fs::create_dir_all(folder.join(TEMPLATES))?;
    if is_empty {
        // After a write that fails halfway, the next one still knows the folder.
        fs::write(folder.join(RECORD), &heading)?;
    }
    for path in stale.iter().map(|path| folder.join(path)).filter(|path| path.exists()) {
        fs::remove_file(path)?;
    }
    let mut record = heading + "\n";
    for (path, text) in files {
        fs::write(folder.join(path), text)?;
        record += &format!("{}  {path}\n", digest(text));
    }
    fs::write(folder.join(RECORD), record)
}

/// The text of a file, if it exists. Git may have changed its line endings.
fn read(folder: &Path, path: &str) -> io::Result<Option<String>> {
    let file = folder.join(path);
    if file.is_symlink() {
        return Err(io::Error::other(format!("{path} is a symbolic link; move it out of the folder")));
    }
    match fs::read(file) {
        Ok(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).replace("\r\n", "\n"))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

fn digest(text: &str) -> String {
    Sha256::digest(text).iter().map(|byte| format!("{byte:02x}")).collect()
}

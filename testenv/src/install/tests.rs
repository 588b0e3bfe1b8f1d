use std::{
    io::{BufRead, BufReader, Cursor},
    net::TcpListener,
    os::unix::fs::PermissionsExt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
};

use sha2::{Digest, Sha256};

use super::*;

/// A channel on loopback that answers every request with one archive, and an empty cache.
struct Fixture {
    installer: Installer,
    format: Format,
    sha256: String,
    downloads: Arc<AtomicUsize>,
    _cache: tempfile::TempDir,
}

impl Fixture {
    fn new(format: Format) -> Self {
        Self::serving(format, |archive| archive)
    }

    fn serving(format: Format, in_transit: fn(Vec<u8>) -> Vec<u8>) -> Self {
        let archive = archive(format);
        let (sha256, length) = (hex::encode(Sha256::digest(&archive)), archive.len());
        let body = in_transit(archive);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let channel = format!("http://{}/", listener.local_addr().unwrap());
        let downloads = Arc::new(AtomicUsize::new(0));
        let counter = downloads.clone();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
                counter.fetch_add(1, Ordering::SeqCst);
                write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n").unwrap();
                stream.write_all(&body).unwrap();
            }
        });
        let cache = tempfile::tempdir().unwrap();
        let installer = Installer { cache: cache.path().to_owned(), channel };
        Self { installer, format, sha256, downloads, _cache: cache }
    }

    fn install(&self) -> Result<PathBuf> {
        let (format, sha256) = (self.format, &self.sha256);
        self.installer.install(&Package { subdir: "os", stem: "tool-1", format, sha256, programs: &["tool"] })
    }

    fn cached(&self) -> Vec<String> {
        names(&self.installer.cache.join("os"))
    }
}

fn names(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

fn archive(format: Format) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for path in ["info/tool", "bin/other", "bin/tool"] {
        let mut header = tar::Header::new_gnu();
        header.set_size(path.len() as u64);
        tar.append_data(&mut header, path, path.as_bytes()).unwrap();
    }
    let tar = tar.into_inner().unwrap();
    match format {
        Format::TarBz2 => {
            let mut encoder = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
            encoder.write_all(&tar).unwrap();
            encoder.finish().unwrap()
        }
        Format::Conda => {
            let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
            zip.start_file("pkg-tool-1.tar.zst", zip::write::SimpleFileOptions::default()).unwrap();
            zip.write_all(&zstd::encode_all(&tar[..], 1).unwrap()).unwrap();
            zip.finish().unwrap().into_inner()
        }
    }
}

#[test]
fn both_formats_yield_only_the_wanted_program_ready_to_run() {
    for format in [Format::TarBz2, Format::Conda] {
        let fixture = Fixture::new(format);
        let installed = fixture.install().unwrap();
        assert_eq!(names(&installed), ["tool"]);
        assert_eq!(fs::read_to_string(installed.join("tool")).unwrap(), "bin/tool");
        assert_ne!(fs::metadata(installed.join("tool")).unwrap().permissions().mode() & 0o100, 0);
    }
}

#[test]
fn concurrent_installations_download_once() {
    // Each opens the lock file anew, so the threads contend just as processes do.
    let fixture = Fixture::new(Format::Conda);
    let start = std::sync::Barrier::new(8);
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                start.wait();
                assert_eq!(fs::read_to_string(fixture.install().unwrap().join("tool")).unwrap(), "bin/tool");
            });
        }
    });
    assert_eq!(fixture.downloads.load(Ordering::SeqCst), 1);
    assert_eq!(fixture.cached(), ["lock", "tool-1"]);
}

#[test]
fn an_altered_package_is_refused_and_nothing_is_kept() {
    let fixture = Fixture::serving(Format::Conda, |archive| archive.into_iter().rev().collect());
    let error = fixture.install().unwrap_err();
    assert!(matches!(&error, Error::Checksum { expected, .. } if *expected == fixture.sha256), "{error}");
    assert_eq!(fixture.cached(), ["lock"]);
}

#[test]
fn a_broken_download_says_what_else_to_try() {
    let fixture = Fixture::serving(Format::Conda, |archive| archive[..10].to_vec());
    let error = fixture.install().unwrap_err().to_string();
    assert!(
        error.contains("cannot download tool-1.conda") && error.contains("KUBEBUILDER_ASSETS"),
        "{error}"
    );
    assert_eq!(fixture.cached(), ["lock"]);
}

#[test]
fn the_remains_of_a_killed_installation_and_a_deleted_program_are_repaired() {
    let fixture = Fixture::new(Format::TarBz2);
    let program = fixture.install().unwrap().join("tool");
    fs::remove_file(&program).unwrap();
    let remains = fixture.installer.cache.join("os/partial/bin");
    fs::create_dir_all(&remains).unwrap();
    fs::write(remains.join("tool"), "bi").unwrap();

    fixture.install().unwrap();
    assert_eq!(fs::read_to_string(program).unwrap(), "bin/tool");
    assert_eq!(fixture.cached(), ["lock", "tool-1"]);
}

#[test]
fn a_platform_without_packages_is_told_about_kubebuilder_assets() {
    let error = packages(KubernetesVersion::default(), "macos", "aarch64").err().unwrap().to_string();
    assert!(error.contains("macos on aarch64") && error.contains("set KUBEBUILDER_ASSETS"), "{error}");
}

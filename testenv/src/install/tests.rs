use std::{
    fs,
    io::{BufRead, BufReader, Cursor, Write},
    net::TcpListener,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use sha2::{Digest, Sha256};

use super::{
    catalog::{Releases, releases},
    conda::Package,
    go::{Module, Platform},
};
use crate::{Error, KubernetesVersion, Result};

#[derive(Clone, Copy, PartialEq)]
enum Format {
    TarBz2,
    Conda,
}

/// A channel on loopback that answers every request with one archive, and an empty cache.
struct Fixture {
    channel: String,
    format: Format,
    sha256: String,
    downloads: Arc<AtomicUsize>,
    cache: tempfile::TempDir,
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
        Self { channel, format, sha256, downloads, cache: tempfile::tempdir().unwrap() }
    }

    fn install(&self) -> Result<PathBuf> {
        let file = if self.format == Format::Conda { "tool-1.conda" } else { "tool-1.tar.bz2" };
        Package { file, sha256: &self.sha256, programs: &["tool"] }.install(self.cache.path(), &self.channel)
    }

    fn cached(&self) -> Vec<String> {
        names(&self.cache.path().join("linux-64"))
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
    let remains = fixture.cache.path().join("linux-64/partial/bin");
    fs::create_dir_all(&remains).unwrap();
    fs::write(remains.join("tool"), "bi").unwrap();

    fixture.install().unwrap();
    assert_eq!(fs::read_to_string(program).unwrap(), "bin/tool");
    assert_eq!(fixture.cached(), ["lock", "tool-1"]);
}

#[test]
fn an_unsupported_platform_is_told_about_kubebuilder_assets() {
    let error = releases(KubernetesVersion::default(), "linux", "riscv64").err().unwrap().to_string();
    assert!(error.contains("linux on riscv64") && error.contains("set KUBEBUILDER_ASSETS"), "{error}");
}

#[test]
fn only_the_older_versions_on_x86_64_linux_need_no_go() {
    for version in [KubernetesVersion::V1_33, KubernetesVersion::default(), KubernetesVersion::V1_37] {
        for platform in [("linux", "x86_64"), ("linux", "aarch64"), ("macos", "x86_64"), ("macos", "aarch64")]
        {
            let is_prebuilt = platform == ("linux", "x86_64") && version < KubernetesVersion::V1_37;
            match releases(version, platform.0, platform.1).unwrap() {
                Releases::Prebuilt([_, kubernetes]) => {
                    assert!(is_prebuilt && kubernetes.file.contains(&format!("-{version}.")));
                }
                Releases::Source(_, [etcd, kubernetes]) => {
                    assert!(!is_prebuilt && kubernetes.version.starts_with(&format!("{version}.")));
                    for module in [etcd, kubernetes] {
                        assert!(module.go_mod.contains(&format!(" v{}\n", module.version)));
                        assert!(module.go_sum.contains(&format!(" v{} h1:", module.version)));
                    }
                }
            }
        }
    }
}

const TOOL_MOD: &str = "module example.com/tool\n";
const TOOL_MAIN: &str = "package main\nimport \"os\"\nfunc main() { os.Stdout.WriteString(\"built\") }\n";

/// A Go module proxy in a folder, which has one small program, and empty caches.
struct GoFixture {
    home: tempfile::TempDir,
    go_mod: String,
    go_sum: String,
}

impl GoFixture {
    /// The checksums are those of `TOOL_MAIN`, and the proxy serves `served_main`.
    fn serving(served_main: &str) -> Self {
        let home = tempfile::tempdir().unwrap();
        let versions = home.path().join("proxy/example.com/tool/@v");
        fs::create_dir_all(&versions).unwrap();
        let [go_mod, main] = ["go.mod", "main.go"].map(|name| format!("example.com/tool@v1.0.0/{name}"));
        let mut zip = zip::ZipWriter::new(fs::File::create(versions.join("v1.0.0.zip")).unwrap());
        for (name, content) in [(&go_mod, TOOL_MOD), (&main, served_main)] {
            zip.start_file(name.as_str(), zip::write::SimpleFileOptions::default()).unwrap();
            zip.write_all(content.as_bytes()).unwrap();
        }
        zip.finish().unwrap();
        fs::write(versions.join("v1.0.0.mod"), TOOL_MOD).unwrap();
        fs::write(versions.join("v1.0.0.info"), r#"{"Version":"v1.0.0"}"#).unwrap();
        let go_sum = format!(
            "example.com/tool v1.0.0 {}\nexample.com/tool v1.0.0/go.mod {}\n",
            go_checksum(&[(&go_mod, TOOL_MOD), (&main, TOOL_MAIN)]),
            go_checksum(&[("go.mod", TOOL_MOD)]),
        );
        Self { home, go_mod: "module build\ngo 1.21.0\nrequire example.com/tool v1.0.0\n".into(), go_sum }
    }

    /// Builds with settings, in the environment and in the `go env` file, that would skip the checksums or break the program.
    fn install_with(&self, go: &Path) -> Result<PathBuf> {
        let home = self.home.path();
        fs::write(home.join("other.mod"), &self.go_mod).unwrap();
        fs::write(home.join("go.work"), "go 1.21.0\nuse ./absent\n").unwrap();
        let flags = format!("-mod=mod -modfile={}", home.join("other.mod").display());
        let work = home.join("go.work").display().to_string();
        let settings = [
            ("GOFLAGS", flags.as_str()),
            ("GOWORK", &work),
            ("GONOSUMDB", "*"),
            ("GOSUMDB", "off"),
            ("GO111MODULE", "off"),
            ("GOOS", "windows"),
            ("GOARCH", "386"),
        ];
        fs::write(home.join("env"), settings.map(|(name, value)| format!("{name}={value}\n")).concat())
            .unwrap();
        let go = || {
            let mut go = Command::new(go);
            go.envs(settings).env("GOENV", home.join("env")).env("GOMODCACHE", home.join("modules"));
            go.env("GOPROXY", format!("file://{}/proxy", home.display())).env("GOTOOLCHAIN", "local");
            go.env_remove("GOPRIVATE").env_remove("GONOPROXY");
            go
        };
        let (go_mod, go_sum) = (&self.go_mod, &self.go_sum);
        let module = Module {
            name: "tool",
            version: "1.0.0",
            go_mod,
            go_sum,
            programs: &[("tool", "example.com/tool")],
        };
        module.install(&home.join("cache"), platform(), go)
    }

    fn install(&self) -> Result<PathBuf> {
        self.install_with(Path::new("go"))
    }

    fn cached(&self) -> Vec<String> {
        let Platform { os, arch } = platform();
        names(&self.home.path().join(format!("cache/{os}-{arch}")))
    }
}

impl Drop for GoFixture {
    fn drop(&mut self) {
        // Go makes its module cache read-only.
        let _ = Command::new("chmod").args(["-R", "u+w"]).arg(self.home.path()).status();
    }
}

fn platform() -> Platform {
    match releases(KubernetesVersion::V1_37, std::env::consts::OS, std::env::consts::ARCH).unwrap() {
        Releases::Source(platform, _) => platform,
        Releases::Prebuilt(_) => unreachable!("1.37 has no package"),
    }
}

/// The checksum of these files in a go.sum.
fn go_checksum(files: &[(&str, &str)]) -> String {
    let line = |(name, content): &(&str, &str)| format!("{}  {name}\n", hex::encode(Sha256::digest(content)));
    format!("h1:{}", STANDARD.encode(Sha256::digest(files.iter().map(line).collect::<String>())))
}

#[test]
fn a_missing_go_is_named_with_the_version_that_is_needed() {
    let fixture = GoFixture::serving(TOOL_MAIN);
    let error = fixture.install_with(&fixture.home.path().join("absent")).unwrap_err().to_string();
    assert!(error.contains("cannot build tool-1.0.0 without Go 1.21.0 or later"), "{error}");
    assert_eq!(fixture.cached(), ["lock"]);
}

#[test]
#[ignore = "needs Go"]
fn a_go_that_is_too_old_is_named_with_the_version_that_is_needed() {
    let mut fixture = GoFixture::serving(TOOL_MAIN);
    fixture.go_mod = fixture.go_mod.replace("1.21.0", "1.999.0");
    let error = fixture.install().unwrap_err().to_string();
    assert!(error.contains("without Go 1.999.0 or later") && error.contains("running go 1."), "{error}");
}

#[test]
#[ignore = "needs Go"]
fn go_builds_once_and_for_this_machine_whatever_the_users_settings() {
    let fixture = GoFixture::serving(TOOL_MAIN);
    let installed: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..4).map(|_| scope.spawn(|| fixture.install().unwrap())).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(Command::new(installed[0].join("tool")).output().unwrap().stdout, b"built");
    assert_eq!(fixture.cached(), ["lock", "tool-1.0.0"]);
    assert_eq!(fixture.install_with(&fixture.home.path().join("absent")).unwrap(), installed[0]);
}

#[test]
#[ignore = "needs Go"]
fn go_refuses_an_altered_module_whatever_the_users_settings() {
    let fixture = GoFixture::serving(&TOOL_MAIN.replace("built", "altered"));
    let error = fixture.install().unwrap_err().to_string();
    assert!(error.contains("example.com/tool@v1.0.0: checksum mismatch"), "{error}");
    assert_eq!(fixture.cached(), ["lock"]);
}

#[test]
#[ignore = "needs Go"]
fn go_refuses_a_module_without_a_pinned_checksum_whatever_the_users_settings() {
    let mut fixture = GoFixture::serving(TOOL_MAIN);
    fixture.go_sum = fixture.go_sum.split_once('\n').unwrap().1.to_owned();
    let error = fixture.install().unwrap_err().to_string();
    assert!(error.contains("missing go.sum entry"), "{error}");
    assert_eq!(fixture.cached(), ["lock"]);
}

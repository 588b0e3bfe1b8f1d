//! The command line: what it reads, what it writes, and what it refuses.

use std::{collections::BTreeMap, fs, path::Path};

use serde_json::{Value, json};
use tempfile::tempdir;

use super::{AWKWARD, awkward_crds, awkward_json};
use crate::{program::Program, support::env};

const CLONE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const LIB: &str = "awkward-example-com-v1/src/lib.rs";

/// The exit code and the standard error.
async fn generate(args: &[&dyn AsRef<Path>]) -> (i32, String) {
    generate_from("/absent".as_ref(), args).await
}

async fn generate_from(kubeconfig: &Path, args: &[&dyn AsRef<Path>]) -> (i32, String) {
    let args = args.iter().map(|arg| arg.as_ref().to_str().unwrap());
    let mut program = Program::start(kubeconfig, &["gen"].into_iter().chain(args).collect::<Vec<_>>());
    (program.exit().await.code().unwrap(), program.stderr.all().join("\n"))
}

/// Every file under `folder`, by its relative path.
fn files(folder: &Path) -> BTreeMap<String, String> {
    let mut found = BTreeMap::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_name().unwrap().to_str().unwrap().to_owned();
        match path.is_dir() {
            true => {
                found.extend(files(&path).into_iter().map(|(inner, text)| (format!("{name}/{inner}"), text)))
            }
            false => drop(found.insert(name, fs::read_to_string(path).unwrap())),
        }
    }
    found
}

fn compiled_module() -> &'static str {
    include_str!("../../src/awkward.rs")
}

#[tokio::test(flavor = "multi_thread")]
async fn the_module_that_these_tests_compile_is_up_to_date() {
    let module = concat!(env!("CARGO_MANIFEST_DIR"), "/src/awkward.rs");
    let (code, said) = generate(&[&"--check", &"--module", &module, &AWKWARD]).await;
    assert_eq!(code, 0, "{said}; run remuda-gen --module {module} {AWKWARD}");
    let untyped = "spec.versions[0].schema.openAPIV3Schema.properties.spec.properties.anything has no type";
    assert!(said.lines().count() == 1 && said.contains(AWKWARD) && said.contains(untyped), "{said}");
}

#[tokio::test(flavor = "multi_thread")]
async fn each_version_gets_a_crate_and_check_notices_a_change() {
    let (input, out) = (tempdir().unwrap(), tempdir().unwrap());
    let (file, out) = (input.path().join("crds.json"), out.path());
    let mut crds = awkward_json();
    let mut unserved = crds[0]["spec"]["versions"][0].clone();
    (unserved["name"], unserved["served"]) = ("v2".into(), false.into());
    crds[0]["spec"]["versions"].as_array_mut().unwrap().push(unserved);
    fs::write(&file, json!({"kind": "List", "items": crds}).to_string()).unwrap();
    let args: [&dyn AsRef<Path>; 6] = [&"--out", &out, &"--remuda", &CLONE, &input.path(), &"--check"];

    assert_eq!(generate(&args).await.0, 1);
    assert!(files(out).is_empty());
    assert_eq!(generate(&args[..5]).await.0, 0);
    let written = files(out);
    let second = ["awkward-example-com-v2/Cargo.toml", "awkward-example-com-v2/src/lib.rs"];
    assert!(
        written.keys().eq(["awkward-example-com-v1/Cargo.toml", LIB].into_iter().chain(second)),
        "{:?}",
        written.keys()
    );
    assert_eq!(written[LIB], compiled_module());
    assert!(written[second[1]].contains("/// The CRD does not serve this version."));
    fs::write(out.join(LIB), written[LIB].replace('\n', "\r\n")).unwrap();
    assert_eq!(generate(&args).await.0, 0);

    fs::write(&file, fs::read_to_string(&file).unwrap().replace("ECDSA", "ML-DSA")).unwrap();
    let (code, said) = generate(&args).await;
    assert!(code == 1 && said.contains(&format!("out of date: {}", out.join(LIB).display())), "{said}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_order_and_the_encoding_of_the_input_change_nothing() {
    let folder = tempdir().unwrap();
    let [reversed, windows, empty, module] =
        ["a.json", "b.yaml", "c.yaml", "out.rs"].map(|name| folder.path().join(name));
    fs::write(&reversed, awkward_json().iter().rev().map(Value::to_string).collect::<String>()).unwrap();
    let text = format!("\u{feff}{}", fs::read_to_string(AWKWARD).unwrap().replace('\n', "\r\n"));
    fs::write(&windows, text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap();
    fs::write(&empty, "# Nothing yet.\n---\n").unwrap();
    let (code, said) = generate(&[&"--module", &module, &reversed, &windows, &empty]).await;
    assert_eq!(code, 0, "{said}");
    assert_eq!(fs::read_to_string(module).unwrap(), compiled_module());
}

#[tokio::test(flavor = "multi_thread")]
async fn the_crds_of_a_cluster_give_the_same_types_as_their_files() {
    let (env, folder) = (env().await, tempdir().unwrap());
    env.install_crds(awkward_crds()).await.unwrap();
    let module = folder.path().join("crds.rs");
    let args: [&dyn AsRef<Path>; 5] =
        [&"--cluster", &"--module", &module, &"--group", &"awkward.example.com"];
    let (code, said) = generate_from(env.kubeconfig(), &args).await;
    assert_eq!(code, 0, "{said}");
    assert_eq!(fs::read_to_string(&module).unwrap(), compiled_module());
}

#[tokio::test(flavor = "multi_thread")]
async fn bad_input_is_named_and_leaves_the_earlier_output_alone() {
    let folder = tempdir().unwrap();
    let (bad, out) = (folder.path().join("bad.json"), folder.path().join("deep/out"));
    assert_eq!(generate(&[&"--out", &out, &AWKWARD]).await.0, 0);
    let schema = "/spec/versions/0/schema/openAPIV3Schema";
    let name = format!("{schema}/properties/spec/properties/name");
    for (pointer, value, expected) in [
        ("/spec/group", json!("../../outside.example"), "spec.group is \"../../outside.example\""),
        ("/spec/versions/0/name", json!("v1/../.."), "spec.versions[0].name is"),
        ("/spec/names/kind", json!("A {} fn f() {} struct B"), "spec.names.kind is"),
        ("/spec/names/plural", json!("a?b"), "spec.names.plural is"),
        ("/apiVersion", json!("apiextensions.k8s.io/v1beta1"), "serves only apiextensions.k8s.io/v1"),
        (schema, Value::Null, "spec.versions[0].schema.openAPIV3Schema is missing"),
        (&name, json!({"type": "text"}), "properties.spec.properties.name.type is \"text\""),
        (&name, json!({"required": 1}), "properties.spec.properties.name.required"),
    ] {
        let mut crd = awkward_json().remove(0);
        *crd.pointer_mut(pointer).unwrap() = value;
        fs::write(&bad, crd.to_string()).unwrap();
        let before = files(folder.path());
        let (code, said) = generate(&[&"--out", &out, &bad]).await;
        assert!(code == 2 && said.contains("bad.json") && said.contains(expected), "{pointer}: {said}");
        assert_eq!(files(folder.path()), before);
    }

    let changed = awkward_json()[0].to_string().replace("ECDSA", "ML-DSA");
    let deep = format!("{}{}", "{\"a\":".repeat(100_000), "}".repeat(100_000));
    for (text, expected) in [(&*changed, "defined differently in"), ("a: [", "line 1"), (&deep, "line 1")] {
        fs::write(&bad, text).unwrap();
        let (code, said) = generate(&[&"--out", &out, &AWKWARD, &bad]).await;
        assert!(code == 2 && said.contains("bad.json") && said.contains(expected), "{said}");
    }
    assert_eq!(files(&out)[LIB], compiled_module());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_of_the_user_s_is_not_replaced() {
    let out = tempdir().unwrap();
    fs::create_dir_all(out.path().join(LIB).parent().unwrap()).unwrap();
    for text in ["// Mine.\n", ""] {
        fs::write(out.path().join(LIB), text).unwrap();
        let (code, said) = generate(&[&"--out", &out.path(), &AWKWARD]).await;
        assert!(code == 2 && said.contains("lib.rs was not written by remuda-gen"), "{said}");
        assert_eq!(files(out.path()), [(LIB.to_owned(), text.to_owned())].into());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_git_url_goes_into_the_manifest_unless_it_holds_a_token() {
    let out = tempdir().unwrap();
    let with = async |url: &str| generate(&[&"--out", &out.path(), &"--remuda", &url, &AWKWARD]).await;
    assert_eq!(with("https://example.com/remuda.git?tag=v\"1").await.0, 0);
    let manifest = &files(out.path())["awkward-example-com-v1/Cargo.toml"];
    assert!(
        manifest.contains(r#"{ git = "https://example.com/remuda.git", tag = "v\"1", default"#),
        "{manifest}"
    );
    let (code, said) = with("https://hunter2@example.com/remuda.git").await;
    assert!(code == 2 && !said.contains("hunter2"), "{said}");
}

//! The CRDs that other projects publish. `.ci/generator` generates their crates, and builds a program from them.

use std::{path::PathBuf, process::Stdio};

use kube::api::{ApiResource, GroupVersionKind, PostParams};
use remuda_generic::{ResourceType, prelude::*};
use remuda_rest::Rest;
use remuda_testenv::TestEnv;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::Command,
};

use super::objects::{Maker, compare};
use crate::{
    controllers::{from_json, until},
    program::Program,
};

/// The program, and the CRDs that its crates were generated from.
fn generated() -> (PathBuf, Vec<Value>) {
    let variable = |name| std::env::var_os(name).unwrap_or_else(|| panic!("{name} is not set"));
    (
        variable("GENERATED_PROGRAM").into(),
        serde_json::from_slice(&std::fs::read(variable("GENERATED_CRDS")).unwrap()).unwrap(),
    )
}

/// Installs the CRD with no other version, and returns its kind. `None` if the server refuses the CRD itself.
async fn install(env: &TestEnv, crd: &Value) -> Option<ResourceType> {
    let mut crd = crd.clone();
    (crd["spec"]["versions"][0]["storage"], crd["spec"]["conversion"]) = (true.into(), Value::Null);
    crd["spec"]["versions"][0]["served"] = true.into();
    let spec = &crd["spec"];
    let [group, version, kind, plural] =
        [&spec["group"], &spec["versions"][0]["name"], &spec["names"]["kind"], &spec["names"]["plural"]]
            .map(|text| text.as_str().unwrap());
    if let Err(error) = env.install_crds([from_json(crd.clone())]).await {
        println!("the server refuses the CRD of {group}/{version} {kind}: {:.200}", error.to_string());
        return None;
    }
    let api = ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, kind), plural);
    Some(ResourceType::new(api, spec["scope"] == "Namespaced"))
}

async fn dry_run(rest: &Rest, resource: &ResourceType, object: &Value) -> Result<Value, ClientError> {
    let key = Key::new(resource.is_namespaced().then_some("default"), "sample");
    let params = PostParams { dry_run: true, ..PostParams::default() };
    Ok(rest.create(resource, &key, object, &params).await?.decode().unwrap())
}

fn sample(crd: &Value, maker: &mut Maker) -> Value {
    let (spec, version) = (&crd["spec"], &crd["spec"]["versions"][0]);
    let mut object = maker.value(&version["schema"]["openAPIV3Schema"]);
    object["apiVersion"] =
        format!("{}/{}", spec["group"].as_str().unwrap(), version["name"].as_str().unwrap()).into();
    (object["kind"], object["metadata"]) = (spec["names"]["kind"].clone(), json!({"name": "sample"}));
    object
}

/// The fullest object that the server accepts, as the server would store it.
async fn accepted(rest: &Rest, resource: &ResourceType, crd: &Value) -> Option<Value> {
    let has_spec = crd.pointer("/spec/versions/0/schema/openAPIV3Schema/properties/spec").is_some();
    for (seed, density) in (0..).zip([1.0, 0.7, 0.5, 0.5, 0.3, 0.3, 0.1, 0.1, 0.0, 0.0]) {
        let mut maker = Maker::new(seed, density);
        let mut object = sample(crd, &mut maker);
        for _ in 0..30 {
            match dry_run(rest, resource, &object).await {
                Ok(_) if has_spec && object["spec"].is_null() => break,
                Ok(stored) => return Some(stored),
                Err(error) => maker.trim(&mut object, error.status()?),
            }
        }
    }
    None
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs what .ci/generator builds"]
async fn objects_of_published_crds_lose_nothing_in_their_types() {
    let (program, crds) = generated();
    let env = TestEnv::start().await.unwrap();
    let rest = Rest::connect(env.config()).await.unwrap();
    let mut child = Command::new(program)
        .arg("echo")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let (mut input, mut output) =
        (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines());
    let mut through_type = async |object: &Value| {
        input.write_all(format!("{object}\n").as_bytes()).await.unwrap();
        serde_json::from_str::<Value>(&output.next_line().await.unwrap().unwrap()).unwrap()
    };

    let (mut faults, mut values, mut installed, mut with_object) = (Vec::new(), 0, 0, 0);
    for crd in &crds {
        let name = format!("{} {}", crd["metadata"]["name"], crd["spec"]["versions"][0]["name"]);
        let fullest = sample(crd, &mut Maker::new(0, 1.0));
        values += compare(&name, &fullest, &through_type(&fullest).await, &mut faults);

        let Some(resource) = install(&env, crd).await else { continue };
        installed += 1;
        match accepted(&rest, &resource, crd).await {
            None => println!("the server accepted no sample of {name}"),
            Some(stored) => {
                with_object += 1;
                let written = through_type(&stored).await;
                values += compare(&name, &stored, &written, &mut faults);
                faults.extend(dry_run(&rest, &resource, &written).await.err().map(|error| error.to_string()));
            }
        }
        // The next CRD may be another version of this one.
        let definitions = remuda_apiextensions_v1::new(&SharedControllerFactory::new(env.client().unwrap()))
            .custom_resource_definition();
        let name = crd["metadata"]["name"].as_str().unwrap();
        definitions.delete(name, &DeleteParams::default()).await.unwrap();
        until("the CRD to go", async || definitions.get(name).await.is_err()).await;
    }
    println!(
        "{} CRDs, {installed} installed, {with_object} with an accepted object, {values} values",
        crds.len()
    );
    assert_eq!(faults, Vec::<String>::new());
    // A sample cannot meet every CEL rule by chance.
    assert!(10 * with_object >= 9 * installed && installed > 0);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs what .ci/generator builds"]
async fn a_handler_on_cert_manager_s_certificate_runs() {
    let (program, crds) = generated();
    let env = TestEnv::start().await.unwrap();
    let crd = crds.iter().find(|crd| crd["metadata"]["name"] == "certificates.cert-manager.io").unwrap();
    let resource = install(&env, crd).await.unwrap();
    let mut program = Program::start_at(&program, env.kubeconfig(), &[]);
    let (rest, key) = (Rest::connect(env.config()).await.unwrap(), Key::namespaced("default", "web"));
    let certificate = json!({
        "apiVersion": "cert-manager.io/v1", "kind": "Certificate", "metadata": {"name": "web"},
        "spec": {"secretName": "web-tls", "issuerRef": {"name": "ca"}, "privateKey": {"algorithm": "ECDSA"}},
    });
    rest.create(&resource, &key, &certificate, &PostParams::default()).await.unwrap();
    program.stdout.has("web-tls Some(Ecdsa)").await;
    until("the condition", async || {
        let stored: Value = rest.get(&resource, &key).await.unwrap().decode().unwrap();
        stored["status"]["conditions"][0]["type"] == "Seen"
            && stored["status"]["conditions"][0]["status"] == "True"
    })
    .await;
    program.signal("TERM").await;
    assert_eq!(program.exit().await.code(), Some(0), "{:?}", program.stderr);
}

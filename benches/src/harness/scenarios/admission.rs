//! The time that a write spends in its defaulter and its validator, as their caller sees it.
//!
//! The harness calls them as the API server does, over TLS and HTTP/1.1 on a connection that stays open. Through the
//! server itself, its own work would be most of each time.

use std::{
    fs,
    net::{Ipv4Addr, TcpListener},
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::{Request, header};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::apps::v1::Deployment;
use kube::core::ApiResource;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use remuda_benches::{protocol::Workload, widget::Widget};
use remuda_testenv::{TestEnv, eventually};
use rustls::{CipherSuite, ClientConfig, RootCertStore};
use serde_json::{Value, json};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsConnector;

use super::{Bench, Figures};
use crate::{
    cluster,
    objects::{self, Seed},
    process::{PATIENCE, Process},
    programs::Contender,
    results::{Figure, Unit},
    reviews::Write,
    seeded::scaled,
};

const WRITES: usize = 2_000;
/// Each is written once before the measuring begins.
const OBJECTS: usize = 200;

/// The writes of one kind.
struct Work {
    api: ApiResource,
    writes: Vec<Write>,
}

pub async fn run(bench: &mut Bench) -> Result<()> {
    let env = cluster::start().await?;
    let objects = scaled(OBJECTS, bench.scale);
    let log_level = json!({ "spec": { "settings": { "LOG_LEVEL": "info" } } });
    let min_ready = json!({ "spec": { "minReadySeconds": 10 } });
    let kinds = [
        Work::record::<Widget>(&env, objects, objects::widget, &log_level).await?,
        Work::record::<Deployment>(&env, objects, objects::deployment, &min_ready).await?,
    ];
    let folder = tempfile::tempdir()?;
    let connector = certify(folder.path())?;

    let trial = async |bench: &Bench, contender| {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let command = match contender {
            Contender::Remuda => bench.programs.rust("bench-admission"),
            _ => bench.programs.contender(contender),
        };
        let args = ["admission", &folder.path().to_string_lossy(), &port.to_string()];
        let mut process = Process::start(command, &args, env.kubeconfig())?;
        let listening = async || TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.ok();
        let stream = eventually("its listener", listening).await.with_context(|| process.log_tail())?;
        let mut caller = Caller::open(&connector, stream).await?;
        let mut figures = Vec::new();
        for work in &kinds {
            let paths = paths(contender, &work.api);
            let measuring = work.measure(&mut process, &mut caller, &paths, scaled(WRITES, bench.scale));
            figures.extend(timeout(PATIENCE, measuring).await.context("it fell silent")??);
        }
        Ok(figures)
    };
    bench.in_turn(|one| matches!(one, Contender::Remuda | Contender::ControllerRuntime), trial).await;
    Ok(())
}

impl Work {
    /// Has the server store the objects, so that they have its defaults and `managedFields`.
    async fn record<K: Workload>(
        env: &TestEnv,
        count: usize,
        seed: fn(usize) -> Seed,
        default: &Value,
    ) -> Result<Self> {
        let client = env.client()?;
        let namespace = env.namespace().await?;
        let create =
            async |number| cluster::create_with_status::<K>(&client, &seed(number), Some(&namespace)).await;
        cluster::for_each(0..count, create).await?;
        let api = ApiResource::erase::<K>(&());
        let stored = cluster::record::<K>(&client).await?;
        let writes = stored.iter().enumerate().map(|(number, json)| Write::new(number, &api, json, default));
        Ok(Self { writes: writes.collect::<Result<_>>()?, api })
    }

    async fn measure(
        &self,
        process: &mut Process,
        caller: &mut Caller,
        paths: &[String; 2],
        count: usize,
    ) -> Result<Figures> {
        for write in &self.writes {
            write.check(&caller.admit(paths, write).await?.1)?;
        }
        let before = process.idle().await?;
        let mut times = Vec::new();
        let mut answers = Vec::new();
        for write in self.writes.iter().cycle().take(count) {
            let (time, answer) = caller.admit(paths, write).await?;
            times.push(time);
            answers.push((write, answer));
        }
        let cpu = process.idle().await?.cpu - before.cpu;
        answers.iter().try_for_each(|(write, answer)| write.check(answer))?;

        times.sort();
        let work = format!("admission/{}", self.api.plural);
        let percentile = |rank: usize| {
            let figure = Figure::new(&format!("{work}/p{rank}"), Unit::Microseconds);
            (figure, times[(count * rank).div_ceil(100) - 1].as_secs_f64() * 1e6)
        };
        Ok(vec![percentile(50), percentile(99), (Figure::new(&work, Unit::CpuSeconds), cpu)])
    }
}

/// Where the contender serves the kind's defaulter and validator.
fn paths(contender: Contender, api: &ApiResource) -> [String; 2] {
    let ApiResource { group, version, kind, plural, .. } = api;
    if contender == Contender::Remuda {
        return ["default", "validate"].map(|verb| format!("/{verb}.{version}.{plural}.{group}"));
    }
    let name = format!("{}-{version}-{}", group.replace('.', "-"), kind.to_lowercase());
    ["mutate", "validate"].map(|verb| format!("/{verb}-{name}"))
}

/// Puts a certificate into `folder`. The client that trusts it offers one cipher, so all contenders use the same.
#[allow(deprecated, reason = "rustls deprecates ring for lacking post-quantum algorithms")]
fn certify(folder: &Path) -> Result<TlsConnector> {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "bench");
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let ca = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
    let key = KeyPair::generate()?;
    let leaf = CertificateParams::new([Ipv4Addr::LOCALHOST.to_string()])?.signed_by(&key, &ca)?;
    fs::write(folder.join("ca.crt"), ca.pem())?;
    fs::write(folder.join("tls.crt"), leaf.pem())?;
    fs::write(folder.join("tls.key"), key.serialize_pem())?;

    let mut roots = RootCertStore::empty();
    roots.add(ca.der().clone())?;
    let mut provider = rustls::crypto::ring::default_provider();
    provider.cipher_suites.retain(|suite| suite.suite() == CipherSuite::TLS13_AES_128_GCM_SHA256);
    let config =
        ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
    Ok(Arc::new(config.with_root_certificates(roots).with_no_client_auth()).into())
}

struct Caller(SendRequest<Full<Bytes>>);

impl Caller {
    async fn open(connector: &TlsConnector, stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        let stream = connector.connect(stream.peer_addr()?.ip().into(), stream).await?;
        let (sender, connection) = handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    async fn admit(&mut self, paths: &[String; 2], write: &Write) -> Result<(Duration, [Bytes; 2])> {
        let start = Instant::now();
        let defaulter = self.post(&paths[0], &write.reviews[0]).await?;
        let validator = self.post(&paths[1], &write.reviews[1]).await?;
        Ok((start.elapsed(), [defaulter, validator]))
    }

    async fn post(&mut self, path: &str, review: &Bytes) -> Result<Bytes> {
        let request = Request::post(format!("{path}?timeout=10s"))
            .header(header::HOST, "127.0.0.1")
            .header(header::CONTENT_TYPE, "application/json")
            .body(Full::new(review.clone()))?;
        self.0.ready().await?;
        let response = self.0.send_request(request).await?;
        ensure!(response.status().is_success(), "{path} answered {}", response.status());
        Ok(response.into_body().collect().await?.to_bytes())
    }
}

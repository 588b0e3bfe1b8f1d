//! Serves recorded Deployments on loopback, for sizes and rates that would take a real server many minutes.
//!
//! It speaks JSON over plain HTTP and has no discovery, which is enough for the Rust contenders.

pub mod script;

use std::{convert::Infallible, io::Write, sync::Arc, time::Duration};

use anyhow::Result;
use bytes::Bytes;
use futures::{StreamExt, stream, stream::BoxStream};
use http::{Request, Response, StatusCode};
use http_body_util::StreamBody;
use hyper::{body::Frame, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use script::State;
use serde_json::json;
use tempfile::NamedTempFile;
use tokio::{net::TcpListener, sync::watch, task::JoinSet, time::sleep};

const EXPIRED: &str = concat!(
    r#"{"type":"ERROR","object":{"kind":"Status","apiVersion":"v1","metadata":{},"status":"Failure","#,
    r#""message":"too old resource version","reason":"Expired","code":410}}"#,
    "\n"
);
const VERSION: &str = concat!(
    r#"{"major":"1","minor":"34","gitVersion":"v1.34.0","gitCommit":"","gitTreeState":"","buildDate":"","#,
    r#""goVersion":"","compiler":"","platform":""}"#
);

type Body = BoxStream<'static, Bytes>;

/// Stops when dropped.
pub struct Replay {
    pub kubeconfig: NamedTempFile,
    shared: Arc<Shared>,
    _listening: JoinSet<()>,
}

struct Shared {
    state: watch::Sender<Arc<State>>,
    /// The version up to which some watch has been sent everything.
    delivered: watch::Sender<u64>,
}

impl Replay {
    pub async fn start(state: Arc<State>) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let mut kubeconfig = NamedTempFile::new()?;
        let document = json!({
            "clusters": [{ "name": "replay", "cluster": { "server": format!("http://{}", listener.local_addr()?) } }],
            "contexts": [{ "name": "replay", "context": { "cluster": "replay" } }],
            "current-context": "replay",
        });
        writeln!(kubeconfig, "{document:#}")?;
        let shared = Arc::new(Shared { state: watch::Sender::new(state), delivered: watch::Sender::new(0) });
        let mut listening = JoinSet::new();
        listening.spawn(listen(listener, shared.clone()));
        Ok(Self { kubeconfig, shared, _listening: listening })
    }

    /// Moves on to `state`, and returns once a watch has been sent all of it, or has started from it.
    pub async fn advance(&self, state: Arc<State>) -> Result<()> {
        let version = state.version;
        self.shared.state.send_replace(state);
        self.shared.delivered.subscribe().wait_for(|delivered| *delivered >= version).await?;
        Ok(())
    }
}

async fn listen(listener: TcpListener, shared: Arc<Shared>) {
    let mut connections = JoinSet::new();
    while let Ok((socket, _)) = listener.accept().await {
        drop(socket.set_nodelay(true));
        let shared = shared.clone();
        let service = service_fn(move |request| {
            let (status, body) = respond(&request, &shared);
            let response = Response::builder().status(status).header("content-type", "application/json");
            std::future::ready(
                response.body(StreamBody::new(body.map(|bytes| Ok::<_, Infallible>(Frame::data(bytes))))),
            )
        });
        connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
    }
}

fn respond<B>(request: &Request<B>, shared: &Arc<Shared>) -> (StatusCode, Body) {
    let parameter = |name| {
        let mut pairs = request.uri().query()?.split('&').filter_map(|pair| pair.split_once('='));
        pairs.find(|(key, _)| *key == name).map(|(_, value)| value)
    };
    let number = |name| parameter(name).and_then(|value| value.parse::<u64>().ok());
    let body = match request.uri().path() {
        "/version" => stream::iter([VERSION.into()]).boxed(),
        "/apis/apps/v1/deployments" if parameter("watch").is_some() => {
            let lifetime = sleep(Duration::from_secs(number("timeoutSeconds").unwrap_or(3600)));
            events(shared.clone(), number("resourceVersion").unwrap_or_default()).take_until(lifetime).boxed()
        }
        "/apis/apps/v1/deployments" => {
            let [start, limit] = [number("continue").unwrap_or(0), number("limit").unwrap_or(u64::MAX)];
            page(shared.state.borrow().clone(), start as usize, limit as usize)
        }
        _ => return (StatusCode::NOT_FOUND, stream::empty().boxed()),
    };
    (StatusCode::OK, body)
}

/// A real server sends a list in large pieces, and each event on its own.
fn page(state: Arc<State>, start: usize, limit: usize) -> Body {
    let end = start.saturating_add(limit).min(state.objects.len());
    let next = if end < state.objects.len() { format!(r#","continue":"{end}""#) } else { String::new() };
    let metadata = format!(r#"{{"resourceVersion":"{}"{next}}}"#, state.version);
    let head = format!(r#"{{"kind":"DeploymentList","apiVersion":"apps/v1","metadata":{metadata},"items":["#);
    let items = (start..end).step_by(10).map(move |from| {
        let comma = if from == start { "" } else { "," };
        format!("{comma}{}", state.objects[from..end.min(from + 10)].join(","))
    });
    stream::iter([head].into_iter().chain(items).chain(["]}\n".into()])).map(Bytes::from).boxed()
}

fn events(shared: Arc<Shared>, from: u64) -> Body {
    let next = move |version: Option<u64>| {
        let shared = shared.clone();
        async move {
            let (version, mut states) = (version?, shared.state.subscribe());
            shared.delivered.send_replace(version);
            let state = states.wait_for(|state| state.version > version).await.ok()?.clone();
            Some(match state.event_after(version) {
                Some(event) => (event, Some(version + 1)),
                None => (EXPIRED.into(), None),
            })
        }
    };
    stream::unfold(Some(from), next).boxed()
}

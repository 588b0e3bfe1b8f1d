//! A stand-in for the kubelet's server, to which the API server forwards requests for logs and exec. It calls the
//! functions that tests have given it. No container runs.

mod spdy;

use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use serde_json::json;
use tokio_rustls::TlsAcceptor;

use crate::{
    Result,
    admin::{Admin, items, meta, object_path},
    credentials::{Authority, Kubeconfig},
    error::BoxError,
    proxy_thread::ProxyThread,
};

/// A request for a container's log, or to run a command in it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ContainerRequest {
    /// The Pod's namespace.
    pub namespace: String,
    /// The Pod's name.
    pub pod: String,
    /// The container's name.
    pub container: String,
    /// For exec, the program and its arguments.
    pub command: Vec<String>,
    /// For exec, all that the client sent to the standard input.
    pub stdin: Vec<u8>,
}

/// What a command seems to print, and how it ends.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ExecAnswer {
    /// 0 for a success.
    pub exit_code: u8,
    /// The standard output.
    pub stdout: Vec<u8>,
    /// The standard error.
    pub stderr: Vec<u8>,
}

impl ExecAnswer {
    /// The command prints `stdout`, and succeeds.
    pub fn success(stdout: impl Into<Vec<u8>>) -> Self {
        Self { stdout: stdout.into(), ..Self::default() }
    }

    /// The command prints `stderr`, and exits with `exit_code`.
    pub fn failure(exit_code: u8, stderr: impl Into<Vec<u8>>) -> Self {
        Self { exit_code, stderr: stderr.into(), ..Self::default() }
    }
}

pub(crate) enum Answer {
    Logs(Box<dyn Fn(&ContainerRequest) -> String + Send + Sync>),
    Exec(Box<dyn Fn(&ContainerRequest) -> ExecAnswer + Send + Sync>),
}

/// An answer for some Pods.
pub(crate) struct Responder {
    /// The path and the query that list the Pods.
    pub list: String,
    pub name: Option<String>,
    pub answer: Answer,
}

/// One kubelet serves every Node of an environment.
pub(crate) struct Kubelet {
    port: u16,
    server: Arc<Server>,
    _thread: ProxyThread,
}

struct Server {
    admin: Kubeconfig,
    responders: Mutex<Vec<Arc<Responder>>>,
}

/// Keeps a responder in force. Once this is dropped, the responder finishes the requests that it has and gets no more.
pub(crate) struct ResponderGuard {
    server: Arc<Server>,
    responder: Arc<Responder>,
}

impl Drop for ResponderGuard {
    fn drop(&mut self) {
        self.server.responders.lock().retain(|responder| !Arc::ptr_eq(responder, &self.responder));
    }
}

impl Kubelet {
    pub fn start(admin: Kubeconfig) -> Result<Self> {
        // The API server does not verify a kubelet's certificate unless it is told to.
        let tls = TlsAcceptor::from(Arc::new(Authority::generate()?.server_tls(false)?));
        let (thread, server) =
            (ProxyThread::start("kubelet")?, Arc::new(Server { admin, responders: Mutex::default() }));
        let serving = server.clone();
        let address = thread.listen(move |stream| {
            let (tls, server) = (tls.clone(), serving.clone());
            async move {
                let service = service_fn(|request| server.respond(request));
                let stream = TokioIo::new(tls.accept(stream).await.ok()?);
                http1::Builder::new().serve_connection(stream, service).with_upgrades().await.ok()
            }
        })?;
        Ok(Self { port: address.port(), server, _thread: thread })
    }

    pub fn add(&self, responder: Responder) -> ResponderGuard {
        let responder = Arc::new(responder);
        self.server.responders.lock().push(responder.clone());
        ResponderGuard { server: self.server.clone(), responder }
    }

    /// Makes the API server send a Node's requests here. A Node that this creates is not ready, so it gets no other Pod.
    pub async fn serve_node(&self, admin: &Admin, name: &str) -> kube::Result<()> {
        let path = object_path("/api/v1/nodes", name);
        let mut node = json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": name } });
        admin.apply(&path, &node).await?;
        node["status"] = json!({
            "addresses": [{ "type": "InternalIP", "address": "127.0.0.1" }],
            "daemonEndpoints": { "kubeletEndpoint": { "Port": self.port } },
        });
        admin.apply(&format!("{path}/status"), &node).await.map(drop)
    }
}

impl Server {
    async fn respond(&self, request: Request<Incoming>) -> Result<Response<Full<Bytes>>, BoxError> {
        let uri = request.uri().clone();
        let ["", call @ ("containerLogs" | "exec"), namespace, pod, container] =
            *uri.path().split('/').collect::<Vec<_>>()
        else {
            return refusal("the test environment's kubelet serves only logs and exec");
        };
        let values = |name: &str| -> Vec<_> {
            let pairs = uri.query().unwrap_or_default().split('&').filter_map(|pair| pair.split_once('='));
            let decode =
                |value: &str| percent_decode_str(&value.replace('+', " ")).decode_utf8_lossy().into_owned();
            pairs.filter(|(key, _)| *key == name).map(|(_, value)| decode(value)).collect()
        };
        let [namespace, pod, container] = [namespace, pod, container].map(String::from);
        let asked =
            ContainerRequest { namespace, pod, container, command: values("command"), stdin: Vec::new() };
        let Some(responder) = self.responder(&asked, call == "exec").await? else {
            let method = if call == "exec" { "answer_exec" } else { "answer_logs" };
            return refusal(&format!("no rule from `{method}` covers the Pod {}", asked.pod));
        };
        if let Answer::Logs(logs) = &responder.answer {
            let log = logs(&asked);
            let lines: Vec<_> = log.split_inclusive('\n').collect();
            let tail =
                values("tailLines").first().and_then(|count| count.parse().ok()).unwrap_or(lines.len());
            return Ok(Response::new(lines[lines.len().saturating_sub(tail)..].concat().into()));
        }
        if !values("tty").is_empty() {
            return refusal("the test environment's kubelet has no terminal");
        }
        let [stdin, stdout, stderr] = ["input", "output", "error"].map(|stream| !values(stream).is_empty());
        tokio::spawn(async move {
            let connection = TokioIo::new(hyper::upgrade::on(request).await?);
            spdy::serve_exec(connection, spdy::Wanted { stdin, stdout, stderr }, |stdin| {
                match &responder.answer {
                    Answer::Exec(exec) => exec(&ContainerRequest { stdin, ..asked }),
                    Answer::Logs(_) => ExecAnswer::default(),
                }
            })
            .await
            .map_err(BoxError::from)
        });
        let response = Response::builder()
            .status(StatusCode::SWITCHING_PROTOCOLS)
            .header(header::CONNECTION, "Upgrade")
            .header(header::UPGRADE, "SPDY/3.1")
            .header("X-Stream-Protocol-Version", "v4.channel.k8s.io");
        Ok(response.body(Full::default())?)
    }

    /// The newest responder that covers the Pod.
    async fn responder(
        &self,
        asked: &ContainerRequest,
        is_exec: bool,
    ) -> Result<Option<Arc<Responder>>, BoxError> {
        let admin = Admin::new(&self.admin)?;
        let responders = self.responders.lock().clone();
        for responder in responders.into_iter().rev() {
            let is_asked = |pod| meta(pod, "namespace") == asked.namespace && meta(pod, "name") == asked.pod;
            if matches!(responder.answer, Answer::Exec(_)) == is_exec
                && responder.name.as_ref().is_none_or(|name| *name == asked.pod)
                && items(&admin.get(&responder.list).await?["items"]).any(is_asked)
            {
                return Ok(Some(responder));
            }
        }
        Ok(None)
    }
}

fn refusal(why: &str) -> Result<Response<Full<Bytes>>, BoxError> {
    Ok(Response::builder().status(StatusCode::BAD_REQUEST).body(why.to_owned().into())?)
}

//! Runs a command in a container, and connects to a Pod's port. Both use a WebSocket, in which the first byte of each
//! message names a channel.

use std::{fmt, io, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures::{FutureExt, SinkExt, Stream, StreamExt, TryStreamExt, future};
use http::{HeaderValue, header};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use kube::core::{Status, request::Error as BuildError};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{self, Message, protocol::Role},
};
use tokio_util::io::{ReaderStream, StreamReader};

use super::{Rest, subresources};
use crate::{
    ErrorKind, Key, ResourceType, Result, Verb, action::Action, body::Accepted, decode, describe_chain,
};

const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
/// A message on this channel closes the channel that its second byte names.
const CLOSE: u8 = 255;
const PORT_DATA: u8 = 0;
const CHUNK: usize = 32 << 10;
const LARGEST_OUTPUT: usize = 64 << 20;
/// Keeps a load balancer from closing the connection of a command that prints nothing.
const PING_INTERVAL: Duration = Duration::from_secs(15);

type Socket = WebSocketStream<TokioIo<Upgraded>>;

/// A command to run in a container. `Debug` shows only the program's name.
#[derive(Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Exec {
    /// The program and its arguments. No shell reads them. The API server's audit log records them, so pass a password
    /// in [`stdin`](Self::stdin).
    pub command: Vec<String>,
    /// The container. A Pod with one container needs none.
    pub container: Option<String>,
    /// What the command reads from its standard input.
    pub stdin: Vec<u8>,
    /// How long to wait for the command to start, and then to end, at most a day. The default is the client's timeout.
    pub timeout: Option<Duration>,
}

impl Exec {
    /// A program and its arguments, such as `["psql", "-c", "select 1"]`.
    pub fn new(command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { command: command.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// Sets [`container`](Self::container).
    #[must_use]
    pub fn in_container(self, name: &str) -> Self {
        Self { container: Some(name.to_owned()), ..self }
    }

    /// Sets [`stdin`](Self::stdin).
    #[must_use]
    pub fn with_stdin(self, input: impl Into<Vec<u8>>) -> Self {
        Self { stdin: input.into(), ..self }
    }

    /// Sets [`timeout`](Self::timeout).
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}

impl fmt::Debug for Exec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exec").field("program", &self.command.first()).finish_non_exhaustive()
    }
}

/// What a command printed, and how it ended. `Debug` shows only the exit code.
#[derive(Clone, Default, PartialEq, Eq)]
#[must_use = "the command may have failed; check `exit_code`"]
pub struct ExecOutput {
    /// 0 if the command succeeded.
    pub exit_code: i32,
    /// The command's standard output.
    pub stdout: Vec<u8>,
    /// The command's standard error.
    pub stderr: Vec<u8>,
}

impl fmt::Debug for ExecOutput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExecOutput").field("exit_code", &self.exit_code).finish_non_exhaustive()
    }
}

/// A connection to a Pod's port. In a test, one end of `tokio::io::duplex` can stand for it.
pub trait PortStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> PortStream for T {}

impl Rest {
    /// Runs a command in a Pod, and waits for its end. After a timeout or a lost connection, it may still be running.
    pub async fn exec(&self, pods: &ResourceType, key: &Key, exec: &Exec) -> Result<ExecOutput> {
        let mut query = format!("stdout=true&stderr=true&stdin={}", !exec.stdin.is_empty());
        let words = exec.command.iter().map(|word| ("command", word));
        for (name, value) in words.chain(exec.container.iter().map(|name| ("container", name))) {
            query += &format!("&{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC));
        }
        let rest = self.clone().with_timeout(exec.timeout.unwrap_or(self.timeout));
        // Only version 5 can close the standard input.
        let (action, socket) = rest.open_socket(pods, key, "exec", &query, "v5.channel.k8s.io").await?;
        let (mut sink, messages) = socket.split();
        let sending = async {
            for chunk in exec.stdin.chunks(CHUNK) {
                sink.send(message(STDIN, chunk)).await?;
            }
            if !exec.stdin.is_empty() {
                sink.send(message(CLOSE, &[STDIN])).await?;
            }
            loop {
                tokio::time::sleep(PING_INTERVAL).await;
                sink.send(Message::Ping(Bytes::new())).await?;
            }
        };
        // A command may exit before it has read its input, so a failure to send does not end the reading.
        let sending = sending.then(|_: tungstenite::Result<()>| future::pending());
        tokio::select! {
            output = read_output(messages) => output.map_err(|kind| action.fail(kind)),
            () = tokio::time::sleep(rest.timeout) => Err(action.fail(ErrorKind::TimedOut(rest.timeout))),
            never = sending => never,
        }
    }

    /// Connects to a port of a Pod. If nothing listens there, the first read fails.
    pub async fn port_forward(
        &self,
        pods: &ResourceType,
        key: &Key,
        port: u16,
    ) -> Result<Box<dyn PortStream>> {
        let query = format!("ports={port}");
        let (_, socket) = self.open_socket(pods, key, "portforward", &query, "v4.channel.k8s.io").await?;
        let (sink, messages) = socket.split();
        // A task does the sending, so that a write needs no flush, as on a TCP socket.
        let (writer, written) = tokio::io::duplex(CHUNK);
        let sending = ReaderStream::with_capacity(written, CHUNK).map_ok(|data| message(PORT_DATA, &data));
        // The protocol cannot close one direction, so the end of the writing must not close the socket.
        tokio::spawn(
            sending
                .map_err(tungstenite::Error::Io)
                .try_fold(sink, async |mut sink, message| sink.send(message).await.map(|()| sink)),
        );
        // Each channel begins with the port's number, in two bytes.
        let mut unread_prefix = [2, 2];
        let data = channels(messages).map_err(io::Error::other).try_filter_map(move |(channel, mut data)| {
            let prefix = &mut unread_prefix[usize::from(channel != PORT_DATA)];
            *prefix -= data.split_to(data.len().min(*prefix)).len();
            future::ready(match channel {
                _ if data.is_empty() => Ok(None),
                PORT_DATA => Ok(Some(data)),
                _ => Err(io::Error::other(String::from_utf8_lossy(&data))),
            })
        });
        Ok(Box::new(tokio::io::join(StreamReader::new(data), writer)))
    }

    async fn open_socket(
        &self,
        pods: &ResourceType,
        key: &Key,
        subresource: &str,
        query: &str,
        protocol: &'static str,
    ) -> Result<(Action, Socket)> {
        // The request is a GET, but it has effects, so like a create it must not be repeated.
        let (action, request) = subresources::build(Verb::Create, pods, key, subresource, |to| {
            let path = to.get_subresource(subresource, key.name())?.uri().path().to_owned();
            http::Request::get(format!("{path}?{query}"))
                .header(header::CONNECTION, "Upgrade")
                .header(header::UPGRADE, "websocket")
                .header(header::SEC_WEBSOCKET_VERSION, "13")
                .header(header::SEC_WEBSOCKET_KEY, BASE64_STANDARD.encode(fastrand::u128(..).to_le_bytes()))
                .header(header::SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(protocol))
                .body(Vec::new())
                .map_err(BuildError::BuildRequest)
        })?;
        let upgraded = match self.open(action.clone(), request, None).await?.response {
            Accepted::Response(response) => hyper::upgrade::on(response).await.ok(),
            Accepted::Held(_) => None,
        };
        let refused =
            || action.fail(ErrorKind::Connection("the server did not switch to a WebSocket".to_owned()));
        let socket =
            Socket::from_raw_socket(TokioIo::new(upgraded.ok_or_else(refused)?), Role::Client, None).await;
        Ok((action, socket))
    }
}

fn message(channel: u8, data: &[u8]) -> Message {
    Message::binary([&[channel], data].concat())
}

/// The channel and the data of each message.
fn channels(
    messages: impl Stream<Item = tungstenite::Result<Message>>,
) -> impl Stream<Item = tungstenite::Result<(u8, Bytes)>> {
    messages.try_filter_map(|message| {
        let Message::Binary(bytes) = message else { return future::ok(None) };
        future::ok(bytes.first().map(|channel| (*channel, bytes.slice(1..))))
    })
}

async fn read_output(
    messages: impl Stream<Item = tungstenite::Result<Message>> + Unpin,
) -> Result<ExecOutput, ErrorKind> {
    let (mut stdout, mut stderr, mut status) = (Vec::new(), Vec::new(), Vec::new());
    let mut channels = channels(messages);
    let mut cut_off = "the connection closed before the command ended".to_owned();
    while let Some(next) = channels.next().await {
        match next {
            Ok((STDOUT, data)) => stdout.extend(data),
            Ok((STDERR, data)) => stderr.extend(data),
            Ok((STATUS, data)) => status.extend(data),
            Ok(_) => {}
            Err(error) => {
                cut_off = describe_chain(&error);
                break;
            }
        }
        if stdout.len() + stderr.len() + status.len() > LARGEST_OUTPUT {
            return Err(ErrorKind::Connection(format!(
                "the command printed over {} MiB",
                LARGEST_OUTPUT >> 20
            )));
        }
    }
    let status: Status = decode(&status).map_err(|_| ErrorKind::Connection(cut_off))?;
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    let exit_code =
        causes.find(|cause| cause.reason == "ExitCode").and_then(|cause| cause.message.parse().ok());
    match exit_code.or(status.is_success().then_some(0)) {
        Some(exit_code) => Ok(ExecOutput { exit_code, stdout, stderr }),
        None => Err(ErrorKind::Refused(status.boxed())),
    }
}

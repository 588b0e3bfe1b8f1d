//! Serves `/explain` and `/explain/RESOURCE/[NAMESPACE/]NAME`, which say why a key is in its state, from the process's
//! memory.
//!
//! Access depends only on the connection's two addresses, since a client can forge any header. Both addresses must be
//! on loopback, because a service mesh's sidecar also connects from loopback, but to the pod's own IP.

mod text;

use std::net::IpAddr;

use axum::{
    Router,
    http::{HeaderMap, StatusCode, Uri, header},
    response::{IntoResponse, Response},
    routing::get,
};
use percent_encoding::percent_decode_str;
use remuda_generic::{Explainer, Key};
use serde::Serialize;
use serde_json::json;
use tokio::net::TcpStream;

const USAGE: &str =
    "write /explain/RESOURCE/NAMESPACE/NAME, or /explain/RESOURCE/NAME for a kind with no namespace";
const NOT_LOCAL: &str = "/explain answers only on loopback connections; use kubectl port-forward, or open it with \
                         Operator::explain_to_all";

#[derive(Clone, Copy)]
enum Format {
    Text,
    Json,
}

/// The routes for one connection.
pub(crate) fn routes(explainer: Explainer, stream: &TcpStream, is_open_to_all: bool) -> Router {
    let [peer, local] = [stream.peer_addr(), stream.local_addr()].map(|end| Some(end.ok()?.ip()));
    let explainer = admits(peer, local, is_open_to_all).then_some(explainer);
    let answer =
        get(async move |uri: Uri, headers: HeaderMap| match (explainer, Format::of(&uri, &headers)) {
            (None, format) => format.unwrap_or(Format::Text).refuse(StatusCode::FORBIDDEN, NOT_LOCAL),
            (_, None) => Format::Text.refuse(StatusCode::BAD_REQUEST, "the format is text or json"),
            (Some(explainer), Some(format)) => answer(&explainer, uri.path(), format),
        });
    let paths = ["/explain", "/explain/", "/explain/{*key}"];
    paths.into_iter().fold(Router::new(), |routes, path| routes.route(path, answer.clone()))
}

/// An address is `None` if the operating system could not tell it. A listener on every interface sees an IPv4 peer as a
/// mapped IPv6 address.
fn admits(peer: Option<IpAddr>, local: Option<IpAddr>, is_open_to_all: bool) -> bool {
    is_open_to_all || [peer, local].iter().all(|end| end.is_some_and(|end| end.to_canonical().is_loopback()))
}

fn answer(explainer: &Explainer, path: &str, format: Format) -> Response {
    // The path is split before it is decoded, so that an encoded slash stays in its name.
    let parts = path.trim_end_matches('/').split('/').skip(2);
    let parts: Vec<_> = parts.map(|part| percent_decode_str(part).decode_utf8_lossy()).collect();
    let (resource, key) = match &parts[..] {
        [] => return format.show(&explainer.overview(), text::overview),
        [resource, name] => (resource, Key::cluster(name)),
        [resource, namespace, name] => (resource, Key::namespaced(namespace, name)),
        _ => {
            let known = explainer.overview().resources.join(", ");
            return format.refuse(StatusCode::NOT_FOUND, &format!("{USAGE}; this process watches: {known}"));
        }
    };
    match explainer.explain_resource(resource, &key) {
        Ok(explanation) => format.show(&explanation, text::explanation),
        Err(error) => format.refuse(StatusCode::NOT_FOUND, &error.to_string()),
    }
}

impl Format {
    /// The format that the request asks for, or `None` if the query names an unknown one. The query overrides `Accept`.
    fn of(uri: &Uri, headers: &HeaderMap) -> Option<Self> {
        let accepted = headers.get_all(header::ACCEPT).iter().filter_map(|value| value.to_str().ok());
        let mut types = accepted.flat_map(|list| list.split(',')).filter_map(|range| range.split(';').next());
        let first = types.find_map(|name| match name.trim().to_ascii_lowercase().as_str() {
            "application/json" => Some(Self::Json),
            "text/plain" => Some(Self::Text),
            _ => None,
        });
        match uri.query().unwrap_or_default().split('&').find_map(|pair| pair.strip_prefix("format=")) {
            Some("json") => Some(Self::Json),
            Some("text") => Some(Self::Text),
            Some(_) => None,
            None => Some(first.unwrap_or(Self::Text)),
        }
    }

    fn show<T: Serialize>(self, answer: &T, as_text: fn(&T) -> String) -> Response {
        match self {
            Self::Text => self.respond(StatusCode::OK, as_text(answer)),
            Self::Json => match serde_json::to_string(answer) {
                Ok(json) => self.respond(StatusCode::OK, json + "\n"),
                Err(_) => self.refuse(StatusCode::INTERNAL_SERVER_ERROR, "cannot write the answer as JSON"),
            },
        }
    }

    fn refuse(self, code: StatusCode, why: &str) -> Response {
        match self {
            Self::Text => self.respond(code, text::escaped(why) + "\n"),
            Self::Json => self.respond(code, json!({"error": why}).to_string() + "\n"),
        }
    }

    fn respond(self, code: StatusCode, body: String) -> Response {
        let content_type = match self {
            Self::Text => "text/plain; charset=utf-8",
            Self::Json => "application/json",
        };
        let headers = [(header::CONTENT_TYPE, content_type), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
        (code, headers, body).into_response()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_connection_from_loopback_to_loopback_is_admitted_unless_all_are() {
        let loopback = "127.0.0.1".parse().ok();
        for local in ["127.0.0.1", "127.8.9.10", "::1", "::ffff:127.0.0.1"] {
            assert!(admits(local.parse().ok(), local.parse().ok(), false), "{local}");
        }
        for remote in ["192.0.2.1", "2001:db8::1", "::ffff:192.0.2.1", "::", "0.0.0.0", "unknown"] {
            let address = remote.parse().ok();
            assert!(!admits(address, loopback, false), "from {remote}");
            assert!(!admits("127.0.0.6".parse().ok(), address, false), "from a sidecar to {remote}");
            assert!(admits(address, address, true), "{remote}");
        }
    }
}

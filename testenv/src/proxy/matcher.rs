//! Selects the requests that the fault proxy should break, hold or count.

use http::Method;

use crate::audit::is_review_group;

/// Selects requests, for a fault, a hold or a count.
#[derive(Clone, Debug)]
#[must_use]
pub struct Match {
    kind: RequestKind,
    in_path: Vec<String>,
    in_query: Vec<String>,
    pub(super) times: usize,
}

#[derive(Clone, Debug)]
enum RequestKind {
    Any,
    Watch,
    List,
    Writes,
    Method(Method),
}

impl Match {
    /// Every request.
    pub fn any() -> Self {
        Self::of(RequestKind::Any)
    }

    /// Watches.
    pub fn watch() -> Self {
        Self::of(RequestKind::Watch)
    }

    /// Each page of a list; not watches, gets or discovery.
    pub fn list() -> Self {
        Self::of(RequestKind::List)
    }

    /// POST, PUT, PATCH and DELETE, except the POST of a token or access review, which stores nothing.
    pub fn writes() -> Self {
        Self::of(RequestKind::Writes)
    }

    /// Requests with this HTTP method.
    pub fn method(method: Method) -> Self {
        Self::of(RequestKind::Method(method))
    }

    /// Only requests whose path, as sent, also contains this text.
    pub fn path_contains(mut self, text: impl Into<String>) -> Self {
        self.in_path.push(text.into());
        self
    }

    /// Only requests whose query, as sent and so percent-encoded, also contains this text.
    pub fn query_contains(mut self, text: impl Into<String>) -> Self {
        self.in_query.push(text.into());
        self
    }

    /// Limits a rule to this many requests, including those that are already open. Counts and holds ignore the limit.
    pub fn times(mut self, times: usize) -> Self {
        self.times = times;
        self
    }

    fn of(kind: RequestKind) -> Self {
        Self { kind, in_path: Vec::new(), in_query: Vec::new(), times: usize::MAX }
    }

    pub(super) fn matches(&self, method: &Method, path: &str, query: &str) -> bool {
        let kind = match &self.kind {
            RequestKind::Any => true,
            RequestKind::Watch => method == Method::GET && asks_to_watch(query),
            RequestKind::List => method == Method::GET && !asks_to_watch(query) && is_collection(path),
            RequestKind::Writes => !method.is_safe() && !path.split('/').nth(2).is_some_and(is_review_group),
            RequestKind::Method(wanted) => method == wanted,
        };
        kind && self.in_path.iter().all(|text| path.contains(text))
            && self.in_query.iter().all(|text| query.contains(text))
    }
}

/// The API server takes any value but `0` and `false` for true. Python's client sends `True`.
fn asks_to_watch(query: &str) -> bool {
    let mut pairs = query.split('&').map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    let watch = pairs.find(|(name, _)| *name == "watch");
    watch.is_some_and(|(_, value)| value != "0" && !value.eq_ignore_ascii_case("false"))
}

fn is_collection(path: &str) -> bool {
    let segments: Vec<_> = path.trim_matches('/').split('/').collect();
    match segments[..] {
        ["api", _, "namespaces", _, "status" | "finalize"] => false,
        ["api", _, ref rest @ ..] | ["apis", _, _, ref rest @ ..] => {
            matches!(rest, [_] | ["namespaces", _, _])
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_told_from_gets_watches_and_discovery() {
        for (path, query, is_list) in [
            ("/api/v1/pods", "", true),
            ("/api/v1/namespaces", "limit=2", true),
            ("/apis/apps/v1/namespaces/a/deployments", "watch=false", true),
            ("/apis/apps/v1/namespaces/a/deployments", "&watch=true", false),
            ("/api/v1/pods", "watch=True", false),
            ("/api/v1/pods", "limit=2&watch", false),
            ("/api/v1/pods", "watch=False", true),
            ("/api/v1/pods", "watch=0", true),
            ("/apis/apps/v1/namespaces/a/deployments/b", "", false),
            ("/api/v1/namespaces/a", "", false),
            ("/api/v1/namespaces/a/status", "", false),
            ("/api/v1/nodes/a/status", "", false),
            ("/apis/apps/v1", "", false),
            ("/version", "", false),
        ] {
            assert_eq!(Match::list().matches(&Method::GET, path, query), is_list, "{path}?{query}");
        }
    }
}

//! Turns any request into one that changes nothing, or refuses it.

use http::{Method, Request, Uri};
use kube::client::Body;
use serde_json::{Map, Value, json};

/// The subresources that are known to honour a dry run. Another may act regardless, as those of aggregated APIs do.
const DRY_RUN_SUBRESOURCES: [&str; 9] = [
    "approval",
    "binding",
    "ephemeralcontainers",
    "eviction",
    "finalize",
    "resize",
    "scale",
    "status",
    "token",
];
/// The subresources through which even a GET reaches into a Pod or a Node.
const CONNECTING_SUBRESOURCES: [&str; 4] = ["attach", "exec", "portforward", "proxy"];

/// Returns a read as it is, and a write as a dry run.
pub(super) async fn make_harmless(request: Request<Body>) -> Result<Request<Body>, kube::Error> {
    let refuse =
        |why: &str| kube::Error::Service(format!("a preview does not send this request, since {why}").into());
    let segments = segments_after_namespace(request.uri().path());
    let subresource = segments.as_ref().and_then(|segments| segments.get(2));
    if subresource.is_some_and(|name| CONNECTING_SUBRESOURCES.contains(name)) {
        return Err(refuse("it reaches into a Pod or a Node"));
    }
    if matches!(*request.method(), Method::GET | Method::HEAD) {
        return Ok(request);
    }
    if segments.is_none() || subresource.is_some_and(|name| !DRY_RUN_SUBRESOURCES.contains(name)) {
        return Err(refuse("the server may not support a dry run of it"));
    }

    let (mut head, mut body) = request.into_parts();
    let query = head.uri.query().unwrap_or_default().split('&');
    let others = query.filter(|pair| !pair.is_empty() && !pair.starts_with("dryRun="));
    let query = others.chain(["dryRun=All"]).collect::<Vec<_>>().join("&");
    head.uri =
        Uri::try_from(format!("{}?{query}", head.uri.path())).map_err(|_| refuse("its URL is invalid"))?;
    // The server ignores the query of a delete that has a body.
    if head.method == Method::DELETE {
        let given = body.collect_bytes().await?;
        let options = if given.is_empty() { Ok(Map::new()) } else { serde_json::from_slice(&given) };
        let mut options = options.map_err(|_| refuse("its options are not JSON"))?;
        options.insert("dryRun".to_owned(), json!(["All"]));
        head.headers.remove(http::header::CONTENT_LENGTH);
        head.headers.insert(http::header::CONTENT_TYPE, http::HeaderValue::from_static("application/json"));
        body = Value::Object(options).to_string().into_bytes().into();
    }
    Ok(Request::from_parts(head, body))
}

/// The resource, name and subresource in a path, as far as it has them. `None` if the path is not about a resource.
fn segments_after_namespace(path: &str) -> Option<Vec<&str>> {
    let segments: Vec<_> = path.split('/').filter(|segment| !segment.is_empty()).collect();
    match segments[..] {
        ["api", _, ref rest @ ..] | ["apis", _, _, ref rest @ ..] => match rest {
            ["namespaces", _, rest @ ..] => Some(rest.to_vec()),
            rest => Some(rest.to_vec()),
        },
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn sent(method: &str, uri: &str) -> Option<String> {
        let request = Request::builder().method(method).uri(uri).body(Body::empty()).unwrap();
        make_harmless(request).await.ok().map(|request| request.uri().to_string())
    }

    #[tokio::test]
    async fn a_write_becomes_a_dry_run_unless_the_server_might_act_on_it() {
        let pod = "/api/v1/namespaces/exec/pods/proxy";
        assert_eq!(sent("GET", pod).await.unwrap(), pod);
        assert_eq!(
            sent("PUT", &format!("{pod}/status?&dryRun=&a=b")).await.unwrap(),
            format!("{pod}/status?a=b&dryRun=All")
        );
        assert_eq!(sent("DELETE", "/api/v1/namespaces/a").await.unwrap(), "/api/v1/namespaces/a?dryRun=All");
        for (method, uri) in [
            ("GET", &*format!("{pod}/exec?command=rm")),
            ("GET", "/api/v1/nodes/a/proxy/run"),
            ("PUT", "/apis/example.com/v1/namespaces/a/machines/b/restart"),
            ("PUT", "/debug/flags/v"),
        ] {
            assert_eq!(sent(method, uri).await, None, "{uri}");
        }
    }
}

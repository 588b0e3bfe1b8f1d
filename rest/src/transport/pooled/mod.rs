//! Builds a transport that adds kube's credentials and headers to each request, and picks an HTTP/2 or HTTP/1.1
//! connection for it.
//!
//! Remuda manages its own connections because kube's client speaks only HTTP/1.1, in which each watch takes a whole
//! connection.

mod batching;
mod certificate;
mod dial;
mod http2;
mod http2_pool;
mod pages;

use std::{error::Error, sync::Arc};

use http::{Request, Response, header, uri::Scheme};
use http_body_util::BodyExt;
use hyper_util::{
    client::legacy,
    rt::{TokioExecutor, TokioTimer},
};
use k8s_openapi::jiff::Timestamp;
use kube::{
    Config,
    client::{Body, ConfigExt},
};
use tokio::runtime::Handle;
use tower::{BoxError, ServiceBuilder, service_fn};

use self::{dial::Connector, http2_pool::Http2Pool, pages::PagePool};
use super::{CLOSED_UNUSED, LaterPage, ResponseBody, Transport};
use crate::describe_chain;

/// The most headers in an HTTP/1.1 response, where hyper's default is 100. The API server sends a header for each
/// warning, and stops once they hold 4,096 characters. Over HTTP/2 the limit is 16 MiB, whatever their number.
const MOST_HEADERS: usize = 4200;

struct Routes {
    http2: Option<Arc<Http2Pool>>,
    /// `None` behind a forwarding proxy, which needs the full URL in each request.
    pages: Option<Arc<PagePool>>,
    /// HTTP/1.1, on which a request has a connection to itself.
    http1: legacy::Client<Connector, Body>,
}

/// Returns the transport, and when its client certificate expires. It runs the credential plugin, if there is one. The
/// current runtime drives the HTTP/2 connections.
pub(crate) fn build(mut config: Config) -> kube::Result<(Transport, Option<Timestamp>)> {
    let credentials = config.auth_layer()?;
    let tls = dial::tls(&config)?;
    let (http1, http2) = dial::connectors(&config, &tls)?;
    let runtime = Handle::try_current().map_err(|error| kube::Error::Service(error.into()))?;
    let forwarding_proxy = dial::forwarding_proxy(&config).cloned();
    if let Some(mut password) = forwarding_proxy.as_ref().and_then(dial::authorization) {
        password.set_sensitive(true);
        config.headers.push((header::PROXY_AUTHORIZATION, password));
    }
    let routes = Arc::new(Routes {
        http2: may_try_http2(&config)
            .then(|| Arc::new(Http2Pool::new(http2, config.cluster_url.clone(), runtime))),
        pages: forwarding_proxy.is_none().then(|| PagePool::new(http1.clone())),
        http1: legacy::Builder::new(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .http1_max_headers(MOST_HEADERS)
            .build(http1),
    });
    let service = ServiceBuilder::new()
        .map_err(|error: BoxError| error.downcast().map_or_else(kube::Error::Service, |error| *error))
        .layer(config.base_uri_layer())
        .option_layer(credentials)
        .layer(config.extra_headers_layer()?)
        .service(service_fn(move |request| Box::pin(routes.clone().send(request))));
    Ok((Transport::new(service), certificate::expiry(&tls)))
}

fn may_try_http2(config: &Config) -> bool {
    let server = &config.cluster_url;
    // HTTP/2 is negotiated in the TLS handshake, and does not allow a user in the URL.
    server.scheme() == Some(&Scheme::HTTPS)
        && !server.authority().is_some_and(|authority| authority.as_str().contains('@'))
        // kube's read timeout applies to a connection, so it works only if each request has its own.
        && config.read_timeout.is_none()
        && std::env::var_os("DISABLE_HTTP2").is_none_or(|value| value.is_empty())
}

impl Routes {
    async fn send(self: Arc<Self>, request: Request<Body>) -> Result<Response<ResponseBody>, BoxError> {
        let (head, body) = request.into_parts();
        if let Some(pages) = self.pages.as_ref().filter(|_| head.extensions.get::<LaterPage>().is_some()) {
            return pages.get(&head).await;
        }
        // An upgrade, as for `exec`, needs HTTP/1.1.
        let may_share = !head.headers.contains_key(header::CONNECTION);
        if let Some(pool) = self.http2.as_ref().filter(|_| may_share)
            && let Some(whole) = body.try_clone()
            && let Some(response) = pool.send(&head, whole.collect_bytes().await?).await?
        {
            return Ok(response);
        }
        let response = self.http1.request(Request::from_parts(head, body)).await.map_err(mark_if_unsent)?;
        Ok(response.map(|body| body.map_err(|error| kube::Error::Service(error.into())).boxed_unsync()))
    }
}

/// Marks the error if a new connection closed before the request was written. That is the only case in which hyper
/// reports a request as cancelled.
fn mark_if_unsent(error: legacy::Error) -> BoxError {
    match error.source().and_then(|cause| cause.downcast_ref::<hyper::Error>()) {
        Some(cause) if cause.is_canceled() || cause.is_closed() => {
            format!("{CLOSED_UNUSED}: {}", describe_chain(cause)).into()
        }
        _ => error.into(),
    }
}

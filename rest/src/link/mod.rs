//! The way from a request to the server: kube's credentials and headers, over connections of our own.
//!
//! kube's client speaks only HTTP/1.1, in which each watch takes a connection.

mod dial;
mod lanes;
mod paced;
mod pool;
mod session;

use std::sync::Arc;

use http::{Request, Response, header, uri::Scheme};
use http_body_util::BodyExt;
use hyper_util::{
    client::legacy,
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Config,
    client::{Body, ConfigExt},
};
use tokio::runtime::Handle;
use tower::{BoxError, ServiceBuilder, service_fn};

use self::{dial::Connector, lanes::Lanes, pool::Pool};
use crate::connection::{Bulky, Incoming, Link};

struct Routes {
    shared: Option<Arc<Pool>>,
    lanes: Arc<Lanes>,
    /// HTTP/1.1, on which a request has a connection to itself.
    single: legacy::Client<Connector, Body>,
}

/// Runs the credential plugin, if there is one. The present runtime drives the shared connections.
pub(crate) fn build(config: Config) -> kube::Result<Link> {
    let credentials = config.auth_layer()?;
    let (single, shared) = dial::connectors(&config)?;
    let runtime = Handle::try_current().map_err(|error| kube::Error::Service(error.into()))?;
    let routes = Arc::new(Routes {
        shared: may_try_http2(&config)
            .then(|| Arc::new(Pool::new(shared, config.cluster_url.clone(), runtime))),
        lanes: Lanes::new(single.clone()),
        single: legacy::Builder::new(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(single),
    });
    let service = ServiceBuilder::new()
        .map_err(|error: BoxError| error.downcast().map_or_else(kube::Error::Service, |error| *error))
        .layer(config.base_uri_layer())
        .option_layer(credentials)
        .layer(config.extra_headers_layer()?)
        .service(service_fn(move |request| Box::pin(routes.clone().send(request))));
    Ok(Link::new(service))
}

fn may_try_http2(config: &Config) -> bool {
    let server = &config.cluster_url;
    // Only TLS says whether the server speaks it, and it has no place for a user in the URL.
    server.scheme() == Some(&Scheme::HTTPS)
        && !server.authority().is_some_and(|authority| authority.as_str().contains('@'))
        // That bound is on a connection, and is meant for one request.
        && config.read_timeout.is_none()
        && std::env::var_os("DISABLE_HTTP2").is_none_or(|value| value.is_empty())
}

impl Routes {
    async fn send(self: Arc<Self>, request: Request<Body>) -> Result<Response<Incoming>, BoxError> {
        let (head, body) = request.into_parts();
        if head.extensions.get::<Bulky>().is_some() {
            return self.lanes.get(&head).await;
        }
        // An upgrade, as for `exec`, needs HTTP/1.1.
        let may_share = !head.headers.contains_key(header::CONNECTION);
        if let Some(pool) = self.shared.as_ref().filter(|_| may_share)
            && let Some(whole) = body.try_clone()
            && let Some(answer) = pool.send(&head, whole.collect_bytes().await?).await?
        {
            return Ok(answer);
        }
        let answer = self.single.request(Request::from_parts(head, body)).await?;
        Ok(answer.map(|body| body.map_err(|error| kube::Error::Service(error.into())).boxed_unsync()))
    }
}

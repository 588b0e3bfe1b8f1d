//! Opens a connection to the API server: TCP, then a proxy if there is one, then TLS.

use std::{pin::Pin, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderValue, Uri, uri::Scheme};
use hyper_rustls::{
    DefaultServerNameResolver, FixedServerNameResolver, HttpsConnector, MaybeHttpsStream, ResolveServerName,
};
use hyper_timeout::TimeoutConnector;
use hyper_util::{
    client::legacy::connect::{
        HttpConnector,
        proxy::{SocksV5, Tunnel},
    },
    rt::TokioIo,
};
use kube::{Config, client::ConfigExt};
use percent_encoding::percent_decode_str;
use rustls::{ClientConfig, crypto::CryptoProvider};
use tokio::net::TcpStream;
use tower::{BoxError, Service, ServiceExt, util::BoxCloneSyncService};

use super::batching::BatchingSocket;

/// Keeps a NAT or a load balancer from dropping a quiet connection.
const TCP_KEEPALIVE: Duration = Duration::from_secs(30);

/// Opens a byte stream to the server's port. Any TLS at this level is with a proxy, and not with the server.
type Route = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<BatchingSocket>>, BoxError>;
pub(super) type Connector = TimeoutConnector<HttpsConnector<Route>>;
pub(super) type Opening = Pin<Box<dyn Future<Output = Result<Stream, BoxError>> + Send>>;
pub(super) type Stream = <Connector as Service<Uri>>::Response;

pub(super) fn open(connector: &Connector, server: &Uri) -> Opening {
    Box::pin(connector.clone().oneshot(server.clone()))
}

/// Builds the TLS settings. This runs the credential plugin, if there is one, to get its client certificate.
pub(super) fn tls(config: &Config) -> kube::Result<ClientConfig> {
    // rustls panics if a build has two providers and none was chosen.
    if CryptoProvider::get_default().is_none() {
        #[allow(deprecated, reason = "ring is what this feature asks for")]
        drop(rustls::crypto::ring::default_provider().install_default());
    }
    config.rustls_client_config()
}

/// Returns a connector that offers only HTTP/1.1, and one that prefers HTTP/2.
pub(super) fn connectors(config: &Config, tls: &ClientConfig) -> kube::Result<(Connector, Connector)> {
    let name: Arc<dyn ResolveServerName + Send + Sync> = match config.tls_server_name.clone() {
        Some(name) => Arc::new(FixedServerNameResolver::new(
            name.try_into()
                .map_err(|error| kube::Error::Service(format!("tls-server-name: {error}").into()))?,
        )),
        None => Arc::new(DefaultServerNameResolver::default()),
    };
    let offering = |protocols: &[&str]| {
        // A pause on an HTTP/2 connection would delay every request that shares it.
        let route = route(config, tls, protocols.is_empty());
        let mut tls = tls.clone();
        tls.alpn_protocols = protocols.iter().map(|protocol| protocol.as_bytes().to_vec()).collect();
        let mut connector = TimeoutConnector::new(HttpsConnector::new(route, tls, false, name.clone()));
        connector.set_connect_timeout(config.connect_timeout);
        connector.set_read_timeout(config.read_timeout);
        connector.set_write_timeout(config.write_timeout);
        connector.set_reset_reader_on_write(config.reset_reader_on_write);
        connector
    };
    Ok((offering(&[]), offering(&["h2", "http/1.1"])))
}

/// The proxy, if it must get the requests themselves and not a `CONNECT`. As in Go, that is the case for an `http://`
/// server, since most proxies open tunnels only to the HTTPS port.
pub(super) fn forwarding_proxy(config: &Config) -> Option<&Uri> {
    let proxy =
        config.proxy_url.as_ref().filter(|proxy| matches!(proxy.scheme_str(), Some("http" | "https")));
    proxy.filter(|_| config.cluster_url.scheme() == Some(&Scheme::HTTP))
}

fn route(config: &Config, tls: &ClientConfig, may_pause: bool) -> Route {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(TCP_KEEPALIVE));
    let is_forwarded = forwarding_proxy(config).is_some();
    let tcp = tcp.map_response(move |io: TokioIo<TcpStream>| {
        let mut socket = BatchingSocket::new(io.into_inner(), may_pause);
        socket.is_forwarded = is_forwarded;
        TokioIo::new(socket)
    });
    match &config.proxy_url {
        None => Route::new(tcp.map_response(MaybeHttpsStream::Http).map_err(BoxError::from)),
        Some(proxy) if matches!(proxy.scheme_str(), Some("socks5" | "socks5h")) => {
            let socks = SocksV5::new(proxy.clone(), tcp);
            Route::new(socks.map_response(MaybeHttpsStream::Http).map_err(BoxError::from))
        }
        Some(proxy) if is_forwarded => {
            let proxy = proxy.clone();
            Route::new(
                HttpsConnector::from((tcp, tls.clone())).map_request(move |_server: Uri| proxy.clone()),
            )
        }
        Some(proxy) => {
            let tunnel = Tunnel::new(proxy.clone(), HttpsConnector::from((tcp, tls.clone())));
            let tunnel = authorization(proxy).into_iter().fold(tunnel, Tunnel::with_auth);
            Route::new(tunnel.map_err(BoxError::from))
        }
    }
}

pub(super) fn authorization(proxy: &Uri) -> Option<HeaderValue> {
    let (user, _) = proxy.authority()?.as_str().rsplit_once('@')?;
    let user: Vec<u8> = percent_decode_str(user).collect();
    format!("Basic {}", BASE64_STANDARD.encode(user)).try_into().ok()
}

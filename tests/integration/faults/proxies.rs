//! `HTTPS_PROXY`, `HTTP_PROXY`, `NO_PROXY` and `proxy-url`, in a process of its own.

use std::{io, net::SocketAddr};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_util::task::AbortOnDropHandle;

use super::tls_gateway;
use crate::{
    controllers::{Journal, namespace},
    program::Program,
    support::env,
};

/// An HTTP and SOCKS5 proxy that leads only to the test's server. Over HTTP it wants the password `hunter2@`.
/// It also serves as an `http://` server.
struct Tunnel {
    address: SocketAddr,
    /// The protocol of each connection that it carried.
    carried: Journal<&'static str>,
    _task: AbortOnDropHandle<()>,
}

impl Tunnel {
    async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let server = server().await;
        let carried = Journal::new();
        let journal = carried.clone();
        let task = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(carry(stream, server, journal.clone()));
            }
        });
        Self { address, carried, _task: AbortOnDropHandle::new(task) }
    }
}

async fn server() -> SocketAddr {
    env().await.config().cluster_url.authority().unwrap().as_str().parse().unwrap()
}

async fn carry(mut client: TcpStream, server: SocketAddr, carried: Journal<&'static str>) -> io::Result<()> {
    let mut head = vec![client.read_u8().await?];
    if head == [5] {
        client.read_exact(&mut [0; 2]).await?;
        client.write_all(&[5, 0]).await?;
        let mut request = [0; 10];
        client.read_exact(&mut request).await?;
        assert_eq!(request[8..], server.port().to_be_bytes());
        client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
        carried.push("socks5");
    } else {
        while !head.ends_with(b"\r\n\r\n") {
            head.push(client.read_u8().await?);
        }
        let head = String::from_utf8(head).unwrap();
        let target = head.split(' ').nth(1).unwrap();
        let is_for_a_proxy = !target.starts_with('/');
        if is_for_a_proxy && !head.contains(&BASE64_STANDARD.encode("me:hunter2@")) {
            return client.write_all(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n").await;
        }
        if !head.starts_with("CONNECT ") {
            carried.push(if is_for_a_proxy { "forwarded" } else { "served" });
            let mut server = tls_gateway::connect(&env().await.config(), "http/1.1").await?;
            server.write_all(head.as_bytes()).await?;
            return tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop);
        }
        assert!(target.ends_with(&format!(":{}", server.port())));
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
        carried.push("http");
    }
    tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(server).await?).await.map(drop)
}

/// Another address of a server on loopback, which the choice of a proxy does not take for one.
fn not_loopback(server: SocketAddr) -> String {
    format!("0.0.0.0:{}", server.port())
}

async fn launch(
    server: &str,
    proxy_url: &str,
    variables: &[(&str, &str)],
) -> (Program, tempfile::NamedTempFile) {
    let mut kubeconfig: Value =
        serde_json::from_slice(&std::fs::read(env().await.kubeconfig()).unwrap()).unwrap();
    let cluster = &mut kubeconfig["clusters"][0]["cluster"];
    cluster["server"] = json!(server);
    cluster["tls-server-name"] = json!("localhost");
    cluster["proxy-url"] = json!(proxy_url);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, kubeconfig.to_string()).unwrap();
    let args = ["replica", &namespace().await, "15000", "10000", "2000"];
    (Program::start_with_proxy(file.path(), &args, variables), file)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_proxy_from_the_environment_or_the_kubeconfig_is_used_unless_the_server_is_exempt() {
    let tunnel = Tunnel::start().await;
    let bare = &*format!("me:hunter2%40@{}", tunnel.address);
    let http = &*format!("http://{bare}");
    let socks = &*format!("socks5://{}", tunnel.address);
    let with_port = &*format!(",localhost, {},", not_loopback(server().await));
    let remote = &*format!("https://{}", not_loopback(server().await));
    let loopback = &*format!("https://{}", server().await);
    let plain_server = Tunnel::start().await;
    let plain = &*format!("http://{}", not_loopback(plain_server.address));
    for (server, proxy_url, variables, expected) in [
        (remote, "", &[("HTTPS_PROXY", http)][..], Some("http")),
        (remote, "", &[("https_proxy", bare), ("NO_PROXY", ",10.0.0.0/8")], Some("http")),
        (remote, "", &[("HTTPS_PROXY", socks)], Some("socks5")),
        (loopback, http, &[], Some("http")),
        (loopback, socks, &[("HTTPS_PROXY", http), ("NO_PROXY", "127.0.0.1")], Some("socks5")),
        (remote, "", &[("HTTPS_PROXY", http), ("NO_PROXY", "0.0.0.0/8")], None),
        (remote, "", &[("HTTPS_PROXY", http), ("no_proxy", with_port)], None),
        (remote, "", &[("HTTP_PROXY", http)], None),
        (loopback, "", &[("HTTPS_PROXY", http)], None),
        (plain, "", &[("HTTPS_PROXY", http)], None),
        (plain, "", &[("http_proxy", http)], Some("forwarded")),
    ] {
        let (mut program, _kubeconfig) = launch(server, proxy_url, variables).await;
        program.stdout.has("ready").await;
        program.signal("TERM").await;
        assert_eq!(program.exit().await.code(), Some(0));
        let mut carried = tunnel.carried.take();
        carried.dedup();
        assert_eq!(carried, Vec::from_iter(expected), "{server} {proxy_url} {variables:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_proxy_that_does_not_work_is_named_without_its_password() {
    let tunnel = Tunnel::start().await;
    let address = tunnel.address;
    let remote = format!("https://{}", not_loopback(server().await));
    for (url, expected) in [
        (format!("http://me:hunter2@{address}"), &*format!("through the proxy {address}")),
        (format!("http://me:hunter2@{address}"), "authorization required"),
        (format!("ftp://me:hunter2@{address}"), "must start with http://"),
        (format!("socks5://me:hunter2@{address}"), "use an HTTP proxy"),
        (format!("http://me:hunter2 x@{address}"), "malformed"),
    ] {
        for (proxy_url, variables) in [(&*url, &[][..]), ("", &[("HTTPS_PROXY", &*url)])] {
            let (mut program, _kubeconfig) = launch(&remote, proxy_url, variables).await;
            assert_eq!(program.exit().await.code(), Some(1));
            let said = program.stderr.all().join("\n");
            assert!(said.contains(expected) && !said.contains("hunter2"), "{said}");
        }
    }
}

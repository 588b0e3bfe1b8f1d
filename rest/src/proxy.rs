//! Which proxy to use. A proxy's URL may hold a password, so no error quotes it.

use http::Uri;
use hyper_util::client::proxy::matcher::Matcher;

const MALFORMED: &str = "the proxy's URL is malformed; percent-encode its user and password";

/// As in client-go, `proxy-url` always holds, and `NO_PROXY` makes exceptions only from `HTTPS_PROXY`.
pub(crate) fn choose(proxy_url: Option<String>, server: &Uri) -> Result<Option<Uri>, String> {
    let from_environment =
        || variable("HTTPS_PROXY").filter(|_| !is_exempt(server, &variable("NO_PROXY").unwrap_or_default()));
    proxy_url.filter(|url| !url.is_empty()).or_else(from_environment).map(|url| parse(&url)).transpose()
}

fn variable(name: &str) -> Option<String> {
    [name, &name.to_lowercase()]
        .into_iter()
        .filter_map(|name| std::env::var(name).ok())
        .find(|value| !value.is_empty())
}

fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    // The matcher knows neither ports nor `*.`.
    let port = format!(
        ":{}",
        server.port_u16().unwrap_or(if server.scheme_str() == Some("http") { 80 } else { 443 })
    );
    let hosts = no_proxy.split(',').map(str::trim).map(|entry| {
        let host = entry.strip_suffix(&port).unwrap_or(entry).trim_matches(['[', ']']);
        host.strip_prefix("*.").unwrap_or(host)
    });
    let matcher = Matcher::builder().all("http://proxy.invalid").no(hosts.collect::<Vec<_>>().join(","));
    matcher.build_lossy().intercept(server).is_none()
}

/// A URL that kube can connect through. With no scheme it is `http`.
pub(crate) fn parse(url: &str) -> Result<Uri, String> {
    let (scheme, rest) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
    let (authority, beyond) = rest.split_once(['/', '?', '#']).unwrap_or((rest, ""));
    // A part of the password would be taken for the host.
    if beyond.contains('@') {
        return Err(MALFORMED.to_owned());
    }
    let scheme = scheme.to_lowercase();
    let uri: Uri = format!("{scheme}://{authority}").parse().map_err(|_| MALFORMED)?;
    match &*scheme {
        "http" | "https" => Ok(uri),
        "socks5" | "socks5h" if authority.contains('@') => {
            Err("a SOCKS5 proxy with a user and password is not supported; use an HTTP proxy".to_owned())
        }
        "socks5" | "socks5h" if uri.port().is_none() => {
            format!("{scheme}://{authority}:1080").parse().map_err(|_| MALFORMED.to_owned())
        }
        "socks5" | "socks5h" => Ok(uri),
        _ => Err("the proxy's URL must start with http://, https:// or socks5://".to_owned()),
    }
}

/// The host and the port, without credentials.
pub(crate) fn address(url: &Uri) -> String {
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    format!("{}{port}", url.host().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_takes_what_kubectl_takes() {
        for (server, no_proxy, exempt) in [
            ("https://a.eks.example", "eks.example", true),
            ("https://a.eks.example", ",other, *.EKS.example,", true),
            ("https://a.eks.example", ".eks.example:443", true),
            ("https://a.eks.example", "ks.example,eks.example:80", false),
            ("https://10.0.0.1:6443", "10.0.0.0/8", true),
            ("https://10.0.0.1:6443", "10.0.0.1:6443", true),
            ("https://10.0.0.1:6443", "10.0.0.1:443,10.1.0.0/16", false),
            ("https://10.0.0.1:6443", "other,*", true),
            ("https://[::1]:6443", "[::1]:6443", true),
            ("https://[::1]:6443", "::1", true),
            ("https://127.0.0.1:6443", "", false),
        ] {
            assert_eq!(is_exempt(&server.parse().unwrap(), no_proxy), exempt, "{server} {no_proxy}");
        }
    }

    #[test]
    fn a_url_is_completed_or_refused_without_being_quoted() {
        assert_eq!(parse("me:pw@proxy:3128/").unwrap(), "http://me:pw@proxy:3128/");
        assert_eq!(parse("SOCKS5://proxy").unwrap(), "socks5://proxy:1080/");
        for url in
            ["ftp://me:hunter2@p", "http://hunter2:1/2@p", "http://me:hunter2 @p", "socks5://me:hunter2@p"]
        {
            assert!(!parse(url).unwrap_err().contains("hunter2"), "{url}");
        }
    }
}

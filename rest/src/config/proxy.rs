//! Chooses and parses the proxy through which the API server is reached. A proxy's URL may hold a password, so no error
//! quotes it.

use std::net::IpAddr;

use http::{Uri, uri::Scheme};

const MALFORMED: &str = "the proxy's URL is malformed; percent-encode its user and password";

/// Chooses as client-go does. The kubeconfig's `proxy-url` always wins. Otherwise the server's scheme picks the
/// environment variable, and no proxy is used if the server is on loopback or in `NO_PROXY`.
pub(crate) fn choose(proxy_url: Option<String>, server: &Uri) -> Result<Option<Uri>, String> {
    let name = if server.scheme() == Some(&Scheme::HTTP) { "HTTP_PROXY" } else { "HTTPS_PROXY" };
    let from_environment =
        || variable(name).filter(|_| !is_exempt(server, &variable("NO_PROXY").unwrap_or_default()));
    proxy_url.filter(|url| !url.is_empty()).or_else(from_environment).map(|url| parse(&url)).transpose()
}

fn variable(name: &str) -> Option<String> {
    [name, &name.to_lowercase()]
        .into_iter()
        .filter_map(|name| std::env::var(name).ok())
        .find(|value| !value.is_empty())
}

fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    let host = server.host().unwrap_or_default().to_lowercase();
    let port = server.port_u16().unwrap_or(if server.scheme() == Some(&Scheme::HTTP) { 80 } else { 443 });
    let port = format!(":{port}");
    let address = ip_address(&host);
    let matches = |entry: &str| {
        // An entry for another port keeps its suffix, and so matches no host.
        let name = entry.strip_suffix(&port).unwrap_or(entry);
        match address {
            Some(address) => ip_address(name) == Some(address) || is_in_range(address, entry) == Some(true),
            // `example.com` stands for itself and its subdomains, and `.example.com` only for the subdomains.
            None => match name.strip_prefix("*.").or(name.strip_prefix('.')) {
                Some(domain) => host.ends_with(&format!(".{domain}")),
                None => !name.is_empty() && (host == name || host.ends_with(&format!(".{name}"))),
            },
        }
    };
    host == "localhost"
        || address.is_some_and(|address| address.is_loopback())
        || no_proxy.to_lowercase().split(',').map(str::trim).any(|entry| entry == "*" || matches(entry))
}

fn ip_address(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok().map(|address: IpAddr| address.to_canonical())
}

/// `None` if `cidr` is not a range of the address's IP version.
fn is_in_range(address: IpAddr, cidr: &str) -> Option<bool> {
    let (network, prefix) = cidr.split_once('/')?;
    let common_bits = match (address, network.parse().ok()?) {
        (IpAddr::V4(address), IpAddr::V4(network)) => (address.to_bits() ^ network.to_bits()).leading_zeros(),
        (IpAddr::V6(address), IpAddr::V6(network)) => (address.to_bits() ^ network.to_bits()).leading_zeros(),
        _ => return None,
    };
    Some(common_bits >= prefix.parse().ok()?)
}

/// Normalizes a proxy's URL so that kube can connect through it. The default scheme is `http`.
pub(crate) fn parse(url: &str) -> Result<Uri, String> {
    let (scheme, rest) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
    let (authority, beyond) = rest.split_once(['/', '?', '#']).unwrap_or((rest, ""));
    // With an unescaped `/`, `?` or `#` in the password, a part of the password would be taken for the host.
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
            ("https://eks.example", "eks.example", true),
            ("https://eks.example", ".eks.example,*.eks.example", false),
            ("https://eks.example.", ",", false),
            ("http://eks.example", "eks.example:80", true),
            ("https://10.0.0.1", "0.1,10.0.0.1/33,::/0", false),
            ("https://10.0.0.1", "0.0.0.0/0", true),
            ("https://[fd00::1]:6443", "[fd00::1]:6443", true),
            ("https://[fd00::1]:6443", "FD00:0::1", true),
            ("https://[fd00::1]:6443", "fd00::/8", true),
            ("https://[fd00::1]:6443", "[fd00::1]:443,fe00::/8", false),
            ("https://127.0.0.2:6443", "", true),
            ("https://[::1]:6443", "", true),
            ("https://[::ffff:127.0.0.1]:6443", "", true),
            ("http://localhost:8001", "", true),
            ("https://localhost.example", "", false),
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

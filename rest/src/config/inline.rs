//! Loads an untrusted kubeconfig, such as one from a Secret, without running a program or reading a file.
//!
//! The `Config` is built from an allowlist of fields, and never by kube's loader, which reads files and the
//! environment. No error quotes the kubeconfig, since it holds credentials.

use http::{HeaderValue, Uri};
use kube::{
    Config,
    config::{AuthInfo, Cluster, Context, ExecAuthCluster, Kubeconfig, KubeconfigError},
};
use serde::Serialize;
use serde_json::Value;

/// The size limit of a Secret.
const LARGEST: usize = 1 << 20;

/// `extensions` and `disable-compression` are harmless, and some tools always write them.
const CLUSTER_FIELDS: [&str; 5] =
    ["server", "tls-server-name", "certificate-authority-data", "disable-compression", "extensions"];
const USER_FIELDS: [&str; 4] = ["token", "client-certificate-data", "client-key-data", "extensions"];

/// The fields that an error may name. Any other key could be a credential that bad indentation turned into a key.
const REFUSED_FIELDS: [&str; 14] = [
    "as",
    "as-groups",
    "as-uid",
    "as-user-extra",
    "auth-provider",
    "certificate-authority",
    "client-certificate",
    "client-key",
    "exec",
    "insecure-skip-tls-verify",
    "password",
    "proxy-url",
    "tokenFile",
    "username",
];

/// Why [`inline_config`] refused a kubeconfig. It names the field or the line, and holds no value.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidKubeconfig(String);

type Checked<T> = Result<T, InvalidKubeconfig>;

fn invalid(why: impl Into<String>) -> InvalidKubeconfig {
    InvalidKubeconfig(why.into())
}

/// Loads the current context of an untrusted kubeconfig. It runs no program, and reads no file or environment variable.
///
/// Each cluster may have `server`, `tls-server-name` and `certificate-authority-data`, and each user `token`,
/// `client-certificate-data` and `client-key-data`. The server must be `https`. The author still chooses the host.
pub fn inline_config(kubeconfig: &[u8]) -> Result<Config, InvalidKubeconfig> {
    let file = Kubeconfig::from_yaml(&text_of(kubeconfig)?).map_err(unreadable)?;
    for (position, named) in file.clusters.iter().enumerate() {
        allow_only(&CLUSTER_FIELDS, &named.cluster, &format!("clusters[{position}].cluster"))?;
    }
    for (position, named) in file.auth_infos.iter().enumerate() {
        allow_only(&USER_FIELDS, &named.auth_info, &format!("users[{position}].user"))?;
    }

    let context = current_context(&file)?;
    let named = file.clusters.iter().find(|named| named.name == context.cluster);
    let cluster = named.and_then(|named| named.cluster.as_ref());
    let cluster = cluster.ok_or_else(|| invalid("the context's cluster is not among clusters"))?;
    let mut config = Config::new(server_of(cluster)?);
    config.tls_server_name = cluster.tls_server_name.clone().filter(|name| !name.is_empty());
    config.disable_compression = cluster.disable_compression.unwrap_or(false);
    if let Some(data) = without_whitespace(cluster.certificate_authority_data.as_deref()) {
        config.root_cert = Some(pem_blocks(&data, "CERTIFICATE", "certificate-authority-data")?);
    }
    if let Some(namespace) = context.namespace.as_ref().filter(|namespace| !namespace.is_empty()) {
        config.default_namespace.clone_from(namespace);
    }
    if let Some(user) = context.user.as_ref().filter(|user| !user.is_empty()) {
        let named = file.auth_infos.iter().find(|named| named.name == *user);
        let named = named.ok_or_else(|| invalid("the context's user is not among users"))?;
        config.auth_info = credentials_of(&named.auth_info)?;
    }
    Ok(config)
}

fn text_of(bytes: &[u8]) -> Checked<String> {
    if bytes.len() > LARGEST {
        return Err(invalid("the kubeconfig is larger than 1 MiB"));
    }
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks();
        let units: Vec<_> = pairs.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok().filter(|_| odd.is_empty())
    };
    let text = match bytes {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    };
    text.ok_or_else(|| invalid("the kubeconfig is not UTF-8, nor UTF-16 with a byte-order mark"))
}

/// Keeps only the position of a parse error, since the parser's message quotes its input.
fn unreadable(error: KubeconfigError) -> InvalidKubeconfig {
    let location = match error {
        KubeconfigError::Parse(error) => error.location(),
        _ => None,
    };
    let place = location.map(|at| format!(" at line {}, column {}", at.line(), at.column()));
    invalid(format!("the text is not a kubeconfig in YAML or JSON{}", place.unwrap_or_default()))
}

/// Refuses any field outside `allowed`. It checks the serialized form, so that a field which kube adds later is refused
/// too.
fn allow_only(allowed: &[&str], entry: &impl Serialize, path: &str) -> Checked<()> {
    let entry = serde_json::to_value(entry).map_err(|_| invalid(format!("{path} cannot be read")))?;
    let mut fields = entry.as_object().into_iter().flatten();
    let Some((name, _)) = fields.find(|(name, value)| !allowed.contains(&name.as_str()) && !is_blank(value))
    else {
        return Ok(());
    };
    let fault = match REFUSED_FIELDS.contains(&name.as_str()) {
        true => format!("{path}.{name} is not allowed"),
        false => format!("{path} has an unknown field"),
    };
    Err(invalid(format!("{fault}; use only {}", allowed[..3].join(", "))))
}

fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        Value::Bool(true) | Value::Number(_) => false,
    }
}

fn current_context(file: &Kubeconfig) -> Checked<&Context> {
    let named = match (file.current_context.as_deref().unwrap_or_default(), &*file.contexts) {
        (_, []) => return Err(invalid("the kubeconfig has no contexts")),
        ("", [only]) => Some(only),
        ("", _) => return Err(invalid("the kubeconfig has several contexts, and no current-context")),
        (current, all) => all.iter().find(|named| named.name == current),
    };
    named
        .and_then(|named| named.context.as_ref())
        .ok_or_else(|| invalid("current-context is not among contexts"))
}

fn server_of(cluster: &Cluster) -> Checked<Uri> {
    let is_plain = |url: &Uri| {
        url.scheme_str() == Some("https")
            && url.query().is_none()
            && url.authority().is_some_and(|at| !at.host().is_empty() && !at.as_str().contains('@'))
    };
    let url = cluster.server.as_ref().and_then(|server| server.trim().parse().ok());
    url.filter(is_plain).ok_or_else(|| invalid("server must be an https:// URL with no user and no query"))
}

fn credentials_of(user: &Option<AuthInfo>) -> Checked<AuthInfo> {
    // kube wraps the secret fields, and serializing is the only way to read them.
    let user = serde_json::to_value(user).unwrap_or_default();
    let token = user["token"].as_str().map(str::trim).filter(|token| !token.is_empty());
    if token.is_some_and(|token| HeaderValue::from_str(token).is_err()) {
        return Err(invalid("token has a line break or a control character"));
    }
    let certificate = without_whitespace(user["client-certificate-data"].as_str());
    let key = without_whitespace(user["client-key-data"].as_str());
    match (&certificate, &key) {
        (Some(certificate), Some(key)) => {
            pem_blocks(certificate, "CERTIFICATE", "client-certificate-data")?;
            pem_blocks(key, "PRIVATE KEY", "client-key-data")?;
        }
        (None, None) => {}
        _ => return Err(invalid("client-certificate-data and client-key-data must come together")),
    }
    Ok(AuthInfo {
        token: token.map(Into::into),
        client_certificate_data: certificate,
        client_key_data: key.map(Into::into),
        ..AuthInfo::default()
    })
}

/// Joins base64 that is wrapped over several lines, as kubectl does. `None` if it is empty.
fn without_whitespace(base64: Option<&str>) -> Option<String> {
    Some(base64?.split_whitespace().collect::<String>()).filter(|data| !data.is_empty())
}

/// Decodes the PEM blocks whose label ends in `label`, and fails if there is none.
fn pem_blocks(base64: &str, label: &str, field: &str) -> Checked<Vec<Vec<u8>>> {
    // kube will decode this data later, and this detour is the only way to run the same base64 decoder.
    let holder = Cluster { certificate_authority_data: Some(base64.to_owned()), ..Cluster::default() };
    let decoded = ExecAuthCluster::try_from(&holder).ok().and_then(|held| held.certificate_authority_data);
    let blocks = decoded.and_then(|text| pem::parse_many(text).ok()).unwrap_or_default();
    let blocks: Vec<_> = blocks
        .into_iter()
        .filter(|block| block.tag().ends_with(label))
        .map(pem::Pem::into_contents)
        .collect();
    if blocks.is_empty() {
        Err(invalid(format!("{field} is not the base64 of a {label} in PEM")))
    } else {
        Ok(blocks)
    }
}

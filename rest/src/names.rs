//! Kubernetes' rules for names.

/// Whether `text` is an RFC 1123 label, as a namespace's name must be.
pub fn is_dns_label(text: &str) -> bool {
    text.len() <= 63 && has_label_syntax(text)
}

/// Whether `text` is an RFC 1123 subdomain, as most objects' names must be. Kubernetes limits only the total length.
pub fn is_dns_subdomain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(has_label_syntax)
}

fn has_label_syntax(text: &str) -> bool {
    let is_allowed = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
    !text.is_empty() && text.bytes().all(is_allowed) && text.trim_matches('-') == text
}

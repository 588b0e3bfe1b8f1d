//! Reads the expiry date from a client certificate's DER, so that it can be renewed in time. kube does not pass on the
//! expiry that a credential plugin prints.

use k8s_openapi::jiff::Timestamp;
use rustls::ClientConfig;

/// The tag of a certificate's `version`, which is absent in X.509 v1.
const VERSION_TAG: u8 = 0xA0;

/// The `notAfter` of the certificate that `tls` presents, if it has one.
pub(super) fn expiry(tls: &ClientConfig) -> Option<Timestamp> {
    not_after(tls.client_auth_cert_resolver.resolve(&[], &[])?.cert.first()?)
}

/// The layout is that of RFC 5280, section 4.1.
fn not_after(certificate: &[u8]) -> Option<Timestamp> {
    let fields = element(element(certificate, 0)?, 0)?;
    // The serial number, the signature's algorithm and the issuer come before the validity.
    let validity = element(fields, 3 + usize::from(*fields.first()? == VERSION_TAG))?;
    let time = str::from_utf8(element(validity, 1)?).ok()?;
    let century = match time.len() {
        13 if time < "50" => "20",
        13 => "19",
        _ => "",
    };
    let (date, time) = time.split_at_checked(8 - century.len())?;
    format!("{century}{date}T{time}").parse().ok()
}

/// The contents of the DER element at `index` among those in `der`.
fn element(der: &[u8], index: usize) -> Option<&[u8]> {
    let (contents, following) = match der {
        [_tag, length @ ..=0x7F, rest @ ..] => rest.split_at_checked(usize::from(*length))?,
        [_tag, 0x81, length, rest @ ..] => rest.split_at_checked(usize::from(*length))?,
        [_tag, 0x82, high, low, rest @ ..] => {
            rest.split_at_checked(u16::from_be_bytes([*high, *low]).into())?
        }
        _ => return None,
    };
    if index == 0 { Some(contents) } else { element(following, index - 1) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn der(tag: u8, contents: &[u8]) -> Vec<u8> {
        let length = u16::try_from(contents.len()).unwrap().to_be_bytes();
        match length {
            [0, short @ ..=0x7F] => [&[tag, short], contents].concat(),
            [0, long] => [&[tag, 0x81, long], contents].concat(),
            [high, low] => [&[tag, 0x82, high, low], contents].concat(),
        }
    }

    #[test]
    fn both_forms_of_time_are_read_and_a_truncated_certificate_has_no_expiry() {
        for (version, issuer, time, expected) in [
            (der(VERSION_TAG, &[2, 1, 2]), 10, "490102030405Z", "2049-01-02T03:04:05Z"),
            (Vec::new(), 200, "990102030405Z", "1999-01-02T03:04:05Z"),
            (Vec::new(), 300, "20510102030405Z", "2051-01-02T03:04:05Z"),
        ] {
            let validity = der(0x30, &[der(0x17, b"750101000000Z"), der(0x17, time.as_bytes())].concat());
            let fields = [version, der(2, &[1]), der(0x30, &[]), der(0x30, &vec![0; issuer]), validity];
            let certificate = der(0x30, &der(0x30, &fields.concat()));
            assert_eq!(not_after(&certificate), expected.parse().ok());
            assert!((0..certificate.len()).all(|length| not_after(&certificate[..length]).is_none()));
        }
    }
}

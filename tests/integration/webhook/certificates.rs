//! The Secret, and mounted files.

use std::{fs, os::unix::fs::symlink, path::Path, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Secret;
use kube::api::PostParams;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use remuda_operator::Operator;
use remuda_webhook::{Certificates, Timings, WebhookServer};
use rustls::{
    RootCertStore,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    pki_types::UnixTime,
};
use serde_json::json;

use super::{Replica, Site, brisk, by_url, certificates_in, connect, serves, socket};
use crate::{
    controllers::{from_json, until},
    logs::Logs,
};

const LOOPBACK: &str = "127.0.0.1";

#[tokio::test(flavor = "multi_thread")]
async fn by_the_clock_the_certificate_is_renewed_and_the_ca_is_rotated_and_the_old_one_dropped() {
    let site = Site::new().await;
    let own = Site::new().await;
    let timings = Timings {
        certificate_lifetime: Duration::from_secs(6),
        ca_lifetime: Duration::from_secs(24),
        ..brisk()
    };
    let (server, address) = by_url(site.guard(), own.certificates());
    let replica = Replica::start(&site, server.timings(timings)).await;
    let first_ca = certificates_in(&own.secret_entry("ca.crt").await).remove(0);
    let first_leaf = own.secret_entry("tls.crt").await;

    until("a renewal", async || own.secret_entry("tls.crt").await != first_leaf).await;
    until("an overlap", async || certificates_in(&site.bundle().await).len() == 2).await;
    until("the old CA to go", async || !certificates_in(&site.bundle().await).contains(&first_ca)).await;
    until("trust", async || connect(address, LOOPBACK, &site.bundle().await).await.is_some()).await;
    site.is_guarded().await;
    replica.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_name_gets_a_new_certificate_that_still_serves_the_old_name() {
    let site = Site::new().await;
    let own = Site::new().await;
    let (server, old_address) = by_url(site.guard(), own.certificates());
    let old = Replica::start(&site, server).await;
    let ca = own.secret_entry("ca.crt").await;

    let (listener, address) = socket();
    let (endpoint, host) = own.service("webhooks", address).await;
    let server = WebhookServer::new(site.guard(), endpoint, own.certificates());
    let new = Replica::start(&site, server.listener(listener).timings(brisk())).await;
    let leaf = own.secret_entry("tls.crt").await;
    assert!(serves(address, &host, &ca, &leaf).await);
    until("the old replica to take it", async || serves(old_address, LOOPBACK, &ca, &leaf).await).await;
    old.stop().await;
    site.is_guarded().await;
    new.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_secret_of_somebody_else_is_left_alone_and_an_empty_one_is_taken() {
    let site = Site::new().await;
    let own = Site::new().await;
    let secret =
        from_json(json!({"metadata": {"name": "certificates"}, "stringData": {"password": "hunter2"}}));
    let theirs: Secret = own.api().create(&PostParams::default(), &secret).await.unwrap();
    let operator = Operator::new(&site.factory().await).webhooks(by_url(site.guard(), own.certificates()).0);
    let error = operator.run(std::future::pending()).await.unwrap_err().to_string();
    assert!(error.contains("certificates holds somebody else's data"), "{error}");
    assert_eq!(own.api::<Secret>().get("certificates").await.unwrap(), theirs);
    assert_eq!(site.validating().get_opt(&site.name).await.unwrap(), None);

    own.untyped::<Secret>().edit("certificates", json!({"data": null})).await.unwrap();
    let replica = Replica::start(&site, by_url(site.guard(), own.certificates()).0).await;
    site.is_guarded().await;
    replica.stop().await;
}

/// `ca.crt`, `tls.crt` and `tls.key`, as another issuer makes them.
pub fn issue(name: &str, last_year: i32) -> [(&'static str, String); 3] {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let mut params = CertificateParams::new([LOOPBACK.to_owned()]).unwrap();
    params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
    let leaf = params.signed_by(&key, &ca).unwrap();
    [("ca.crt", ca.pem()), ("tls.crt", leaf.pem()), ("tls.key", key.serialize_pem())]
}

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;

/// The entries of the Secret, as a replica makes them whose clock is ahead by these seconds for the CA and the certificate.
fn issued_ahead(ca_lead: u64, leaf_lead: u64) -> [(&'static str, String); 4] {
    let dated = |hosts: Vec<String>, lead: u64, lifetime: u64| {
        let mut params = CertificateParams::new(hosts).unwrap();
        let present =
            rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(UnixTime::now().as_secs() + lead);
        params.not_before = present - Duration::from_secs(HOUR);
        params.not_after = present + Duration::from_secs(lifetime);
        params
    };
    let mut params = dated(Vec::new(), ca_lead, 3 * 365 * DAY);
    params.distinguished_name.push(DnType::CommonName, format!("ca-{ca_lead}-{leaf_lead}"));
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let (ca_key, key) = (KeyPair::generate().unwrap(), KeyPair::generate().unwrap());
    let ca_key_pem = ca_key.serialize_pem();
    let ca = CertifiedIssuer::self_signed(params, ca_key).unwrap();
    let leaf = dated(vec![LOOPBACK.to_owned()], leaf_lead, 90 * DAY).signed_by(&key, &ca).unwrap();
    [("ca.crt", ca.pem()), ("tls.crt", leaf.pem()), ("tls.key", key.serialize_pem()), ("ca.key", ca_key_pem)]
}

/// Whether the certificate in the Secret is valid at this time.
#[allow(deprecated, reason = "rustls deprecates ring for lacking post-quantum algorithms")]
async fn is_valid_at(own: &Site, seconds: u64) -> bool {
    let data = own.api::<Secret>().get("certificates").await.unwrap().data.unwrap();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates_in(&data["ca.crt"].0));
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build().unwrap();
    let (leaf, host) = (certificates_in(&data["tls.crt"].0).remove(0), LOOPBACK.try_into().unwrap());
    let time = UnixTime::since_unix_epoch(Duration::from_secs(seconds));
    verifier.verify_server_cert(&leaf, &[], &host, &[], time).is_ok()
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_clock_that_is_ahead_has_issued_is_replaced_by_what_suits_both_clocks() {
    let site = Site::new().await;
    let own = Site::new().await;
    let logs = Logs::capture();
    let (server, address) = by_url(site.guard(), own.certificates());
    let replica = Replica::start(&site, server).await;
    let far = 3650 * DAY;
    for (round, (ca_lead, leaf_lead)) in
        [(0, 2 * HOUR), (2 * HOUR, 2 * HOUR), (2 * HOUR, 0), (far, far)].into_iter().enumerate()
    {
        let entries = issued_ahead(ca_lead, leaf_lead);
        let data: serde_json::Map<_, _> =
            entries.iter().map(|(name, pem)| (name.to_string(), json!(pem))).collect();
        own.untyped::<Secret>().edit("certificates", json!({"stringData": data})).await.unwrap();
        until("the log", async || logs.lines(&["WARN", "clocks disagree"]).len() > round).await;

        let (cas, leaf) = (own.secret_entry("ca.crt").await, own.secret_entry("tls.crt").await);
        assert_ne!(certificates_in(&leaf), certificates_in(entries[1].1.as_bytes()));
        assert_eq!(certificates_in(&cas) == certificates_in(entries[0].1.as_bytes()), ca_lead == 0);
        until("the new certificate", async || serves(address, LOOPBACK, &site.bundle().await, &leaf).await)
            .await;
        site.is_guarded().await;
        // A certificate is due after two thirds of its life, so the other replica finds 60 days to go.
        assert!(is_valid_at(&own, UnixTime::now().as_secs() + leaf_lead * 3 / 2 + 89 * DAY).await);
    }
    assert_eq!(logs.lines(&["clocks disagree"]).len(), 4);
    replica.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lone_replica_whose_clock_is_ahead_issues_for_the_api_servers_clock_too() {
    let site = Site::new().await;
    let own = Site::new().await;
    let (server, address) = by_url(site.guard(), own.certificates());
    let replica = Replica::start(&site, server).await;
    let servers_time = UnixTime::now().as_secs() - 2 * HOUR;
    assert!(!is_valid_at(&own, servers_time).await);

    // The Secret as an API server dates it whose clock is two hours behind the replica's.
    let secrets = own.untyped::<Secret>();
    let mut entries = secrets.get("certificates").await.unwrap()["metadata"]["managedFields"].take();
    entries[0]["time"] =
        json!(k8s_openapi::jiff::Timestamp::from_second(servers_time as i64).unwrap().to_string());
    // The server ignores an edit of nothing but the times.
    entries[0]["manager"] = "earlier".into();
    secrets.edit("certificates", json!({"metadata": {"managedFields": entries}})).await.unwrap();
    until("a certificate for that time", async || is_valid_at(&own, servers_time).await).await;
    let leaf = own.secret_entry("tls.crt").await;
    until("the new certificate", async || serves(address, LOOPBACK, &site.bundle().await, &leaf).await).await;
    replica.stop().await;
}

/// Changes all files at once, as the kubelet does.
fn mount(folder: &Path, generation: &str, files: &[(&str, String)]) {
    fs::create_dir(folder.join(generation)).unwrap();
    for (name, text) in files {
        fs::write(folder.join(generation).join(name), text).unwrap();
        drop(symlink(Path::new("..data").join(name), folder.join(name)));
    }
    symlink(generation, folder.join("..data_tmp")).unwrap();
    fs::rename(folder.join("..data_tmp"), folder.join("..data")).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn mounted_files_are_reloaded_and_bad_ones_change_nothing() {
    let site = Site::new().await;
    let logs = Logs::capture();
    let folder = tempfile::tempdir().unwrap();
    let first = issue("first", 4000);
    let second = issue("second", 4000);
    mount(folder.path(), "..1", &first);
    let (server, address) = by_url(site.guard(), Certificates::files(folder.path()));
    let replica = Replica::start(&site, server).await;
    site.is_guarded().await;

    fs::write(folder.path().join("tls.crt"), &second[1].1).unwrap();
    logs.has(&["tls.key is not the key of tls.crt"]).await;
    mount(folder.path(), "..expired", &issue("expired", 2000));
    logs.has(&["tls.crt has expired"]).await;
    mount(folder.path(), "..early", &issued_ahead(0, 2 * HOUR));
    logs.has(&["tls.crt is not valid yet"]).await;
    mount(folder.path(), "..early-ca", &issued_ahead(2 * HOUR, 0));
    logs.has(&["the CA in ca.crt is not valid yet"]).await;
    let mut without_ca = second.clone();
    without_ca[0].1 = "<html>Not found</html>".to_owned();
    mount(folder.path(), "..no-ca", &without_ca);
    logs.has(&["ca.crt is damaged"]).await;
    assert!(serves(address, LOOPBACK, &site.bundle().await, first[1].1.as_bytes()).await);

    let as_saved =
        second.clone().map(|(name, text)| (name, format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"))));
    mount(folder.path(), "..2", &as_saved);
    until("the new certificate", async || {
        serves(address, LOOPBACK, &site.bundle().await, second[1].1.as_bytes()).await
    })
    .await;
    site.is_guarded().await;
    replica.stop().await;
    assert!(!logs.text().contains(second[2].1.lines().nth(1).unwrap()));
}

//! The Secret, and mounted files.

use std::{fs, os::unix::fs::symlink, path::Path, time::Duration};

use k8s_openapi::api::core::v1::Secret;
use kube::api::PostParams;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use remuda_operator::Operator;
use remuda_webhook::{Certificates, Timings, WebhookServer};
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
fn issue(name: &str, last_year: i32) -> [(&'static str, String); 3] {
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

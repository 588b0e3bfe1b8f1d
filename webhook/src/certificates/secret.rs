//! Keeps the webhooks' CA and serving certificate in a Secret that all replicas share. Any replica may renew them, and
//! the resourceVersion decides whose write wins.
//!
//! `tls.crt` and `tls.key` are served. `ca.key` is the key of the newest CA, and `ca.crt` holds that CA and the issuer
//! of `tls.crt`. If those two differ, a rotation is in progress: the newest CA signs a certificate once the API servers
//! trust it.
//!
//! Replicas' clocks may disagree. If a replica with a fast clock issued a certificate that is not valid yet for another
//! replica, that other replica issues a new one, which is valid by both clocks.

use std::{collections::BTreeSet, time::Duration};

use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    ResourceExt,
    api::{ObjectMeta, Patch, PatchParams},
};
use remuda_generic::__private::announce;
use remuda_operator::__private::{Certificate, ServingCert, date, now};
use remuda_rest::{Error as ClientError, Key, ResourceType, Rest};

use super::issue::{Ca, Validity, renewal_time};
use crate::{Error, Timings};

/// The annotation that names the `Webhooks` to which the Secret belongs.
const OWNER: &str = "remuda-webhook/name";
/// A resourceVersion that no Secret has. A server-side apply ignores the version when it creates, so with this one it
/// either creates the Secret or conflicts.
const ONLY_IF_ABSENT: &str = "1";
/// A new certificate keeps up to this many hosts of its predecessor, since another release may still need them.
const MOST_HOSTS: usize = 16;

pub(crate) struct SharedSecret {
    pub key: Key,
    pub owner: String,
    pub host: String,
    pub timings: Timings,
}

pub(crate) struct SecretContents {
    authority: Ca,
    pub serving: ServingCert,
}

impl SecretContents {
    pub fn cas(&self) -> BTreeSet<Certificate> {
        self.serving.issuer.iter().chain([&self.authority.certificate]).cloned().collect()
    }

    /// The time until the certificate or the CA is due for renewal, or `None` while a rotation is in progress.
    pub fn until_renewal(&self) -> Option<Duration> {
        let due = renewal_time(&self.serving.leaf).min(renewal_time(&self.authority.certificate));
        let is_settled = self.serving.issuer.as_ref() == Some(&self.authority.certificate);
        is_settled.then(|| Duration::from_secs((due - now()).max(0).unsigned_abs()))
    }
}

impl SharedSecret {
    /// Reads the Secret, and rewrites it if anything in it is missing, damaged, due for renewal or not valid yet.
    pub async fn renew(
        &self,
        rest: &Rest,
        served: Option<&ServingCert>,
        is_trusted: impl Fn(&Certificate) -> bool,
    ) -> Result<SecretContents, Error> {
        let secret = self.read(rest).await?;
        let entry = |name: &str| {
            secret.data.as_ref().and_then(|data| data.get(name)).map_or(&[][..], |bytes| &bytes.0)
        };
        let cas = Certificate::all_in(entry("ca.crt")).unwrap_or_default();
        let stored =
            ServingCert::new(entry("tls.crt"), entry("tls.key"), &cas).ok().filter(|_| !cas.is_empty());

        let found = Ca::find(&cas, entry("ca.key"));
        let stored_ca = found.as_ref().map(|authority| &authority.certificate);
        let stored_leaf = stored.as_ref().map(|serving| &serving.leaf);
        // The API server dates each write in `managedFields`, so even a lone replica can tell that its clock is ahead.
        let written =
            secret.managed_fields().iter().filter_map(|entry| Some(entry.time.as_ref()?.0.as_second())).max();
        let slowest_now = written.map_or_else(now, |written| written.min(now()));
        let ca_validity = Validity::after(stored_ca, slowest_now, self.timings.ca_lifetime);
        let leaf_validity = Validity::after(stored_leaf, slowest_now, self.timings.certificate_lifetime);
        let start = stored_ca.into_iter().chain(stored_leaf).map(|certificate| certificate.not_before).max();
        let future_start = start.filter(|start| slowest_now < *start);

        let is_current = |certificate: &Certificate| {
            certificate.not_before <= slowest_now && now() < renewal_time(certificate)
        };
        let found = found.filter(|authority| is_current(&authority.certificate));
        let has_new_authority = found.is_none();
        let authority = found.map_or_else(|| Ca::generate(ca_validity), Ok)?;

        // Until the API servers trust a new CA, the Secret keeps the certificate in use, for replicas that start
        // meanwhile.
        let in_use = stored.as_ref().or(served.filter(|_| has_new_authority));
        let is_usable = |serving: &&ServingCert| match &serving.issuer {
            _ if !serving.leaf.is_for(&self.host) || !serving.is_valid() => false,
            Some(issuer) if *issuer == authority.certificate => is_current(&serving.leaf),
            Some(issuer) => {
                serving.leaf.not_before.max(issuer.not_before) <= slowest_now
                    && !is_trusted(&authority.certificate)
            }
            None => false,
        };
        let serving = match in_use.filter(is_usable) {
            Some(serving) => serving.clone(),
            None => authority.issue(self.hosts(in_use.or(served)), leaf_validity)?,
        };

        let contents = SecretContents { authority, serving };
        if has_new_authority || stored.is_none_or(|stored| stored.leaf != contents.serving.leaf) {
            self.write(rest, &contents, secret.resource_version()).await?;
            let what = if has_new_authority { "CA" } else { "certificate" };
            tracing::info!("put a new {what} for the webhooks into the Secret {}", self.key);
            if let Some(start) = future_start.map(date) {
                announce(format_args!(
                    "replaced the {what} in the Secret {}, which was not valid until {start}; the replicas' and the API \
                     server's clocks disagree",
                    self.key
                ));
            }
        }
        Ok(contents)
    }

    fn hosts(&self, in_use: Option<&ServingCert>) -> Vec<String> {
        let others =
            in_use.into_iter().flat_map(|serving| serving.leaf.hosts()).filter(|host| *host != self.host);
        std::iter::once(self.host.clone()).chain(others).take(MOST_HOSTS).collect()
    }

    /// An absent Secret reads as an empty one.
    async fn read(&self, rest: &Rest) -> Result<Secret, Error> {
        let Some(raw) = rest.get_opt(&ResourceType::of::<Secret>(), &self.key).await? else {
            return Ok(Secret::default());
        };
        let secret: Secret = remuda_rest::decode_object(raw.as_bytes())
            .map_err(|error| ClientError::new(format_args!("read the Secret {}", self.key), error.into()))?;
        let is_owned = match secret.annotations().get(OWNER) {
            Some(owner) => *owner == self.owner,
            None => secret.data.iter().flatten().all(|(_, value)| value.0.is_empty()),
        };
        if is_owned { Ok(secret) } else { Err(Error::ForeignSecret(self.key.clone())) }
    }

    /// Uses a server-side apply, which copies no value into an annotation, and which a role can limit to this one name.
    async fn write(
        &self,
        rest: &Rest,
        contents: &SecretContents,
        version: Option<String>,
    ) -> Result<(), Error> {
        let data = [
            ("ca.crt", Certificate::pem(&contents.cas())),
            ("ca.key", contents.authority.key_pem.clone().into_bytes()),
            ("tls.crt", Certificate::pem([&contents.serving.leaf])),
            ("tls.key", contents.serving.key_pem.clone()),
        ];
        let metadata = ObjectMeta {
            name: Some(self.key.name().to_owned()),
            annotations: Some([(OWNER.to_owned(), self.owner.clone())].into()),
            resource_version: Some(version.unwrap_or_else(|| ONLY_IF_ABSENT.to_owned())),
            ..ObjectMeta::default()
        };
        let data = data.into_iter().map(|(name, bytes)| (name.to_owned(), ByteString(bytes))).collect();
        let secret = Secret { metadata, data: Some(data), ..Secret::default() };
        let params = PatchParams::apply("remuda-webhook").force();
        rest.patch(&ResourceType::of::<Secret>(), &self.key, None, &Patch::Apply(&secret), &params).await?;
        Ok(())
    }
}

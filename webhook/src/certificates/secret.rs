//! The Secret in which replicas share their CA and certificate. Any of them may write; the resourceVersion picks one.
//!
//! `tls.crt` and `tls.key` are what is to be served. `ca.key` belongs to the newest CA, and `ca.crt` holds that one and
//! the issuer of `tls.crt`. Where the two differ, a rotation is under way: the newest CA signs once it is trusted.
//!
//! Replicas' clocks may disagree. Each replaces what is not valid by its own, with a certificate that suits both clocks.

use std::{collections::BTreeSet, time::Duration};

use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    ResourceExt,
    api::{ObjectMeta, Patch, PatchParams},
};
use remuda_generic::__private::announce;
use remuda_rest::{Error as ClientError, Key, ResourceType, Rest};

use super::{
    issue::{Authority, Term, renewal_time},
    x509::{Certificate, Identity, date, now},
};
use crate::Error;

/// The annotation that says whose Secret it is.
const OWNER: &str = "remuda-webhook/name";
/// An apply ignores the version when it creates, and no Secret has this one. So it creates, or else conflicts.
const ONLY_IF_ABSENT: &str = "1";
/// A certificate keeps the hosts of its predecessor, which another release may need, up to this many.
const MOST_HOSTS: usize = 16;

pub(crate) struct SharedSecret {
    pub key: Key,
    pub owner: String,
    pub host: String,
    pub leaf_lifetime: Duration,
    pub ca_lifetime: Duration,
}

pub(crate) struct Contents {
    authority: Authority,
    pub identity: Identity,
}

impl Contents {
    pub fn cas(&self) -> BTreeSet<Certificate> {
        self.identity.issuer.iter().chain([&self.authority.certificate]).cloned().collect()
    }

    /// The time until something is to be renewed.
    pub fn lasts(&self) -> Duration {
        let due = renewal_time(&self.identity.leaf).min(renewal_time(&self.authority.certificate));
        Duration::from_secs((due - now()).max(0).unsigned_abs())
    }

    pub fn is_rotating(&self) -> bool {
        self.identity.issuer.as_ref() != Some(&self.authority.certificate)
    }
}

impl SharedSecret {
    /// Reads the Secret, and writes it if anything in it is missing, damaged, due or not valid yet.
    pub async fn renew(
        &self,
        rest: &Rest,
        served: Option<&Identity>,
        is_trusted: impl Fn(&Certificate) -> bool,
    ) -> Result<Contents, Error> {
        let secret = self.read(rest).await?;
        let entry = |name: &str| {
            secret.data.as_ref().and_then(|data| data.get(name)).map_or(&[][..], |bytes| &bytes.0)
        };
        let cas = Certificate::all_in(entry("ca.crt")).unwrap_or_default();
        let stored = Identity::new(entry("tls.crt"), entry("tls.key"), &cas).ok().filter(|_| !cas.is_empty());

        let found = Authority::find(&cas, entry("ca.key"));
        let stored_ca = found.as_ref().map(|authority| &authority.certificate);
        let stored_leaf = stored.as_ref().map(|identity| &identity.leaf);
        // The API server's clock dates each write, so even a lone replica learns that its own clock is ahead.
        let written =
            secret.managed_fields().iter().filter_map(|entry| Some(entry.time.as_ref()?.0.as_second())).max();
        let earliest = written.map_or_else(now, |written| written.min(now()));
        let ca_term = Term::after(stored_ca, earliest, self.ca_lifetime);
        let leaf_term = Term::after(stored_leaf, earliest, self.leaf_lifetime);
        let start = stored_ca.into_iter().chain(stored_leaf).map(|certificate| certificate.not_before).max();
        let future_start = start.filter(|start| earliest < *start);

        let is_current = |certificate: &Certificate| {
            certificate.not_before <= earliest && now() < renewal_time(certificate)
        };
        let found = found.filter(|authority| is_current(&authority.certificate));
        let has_new_authority = found.is_none();
        let authority = found.map_or_else(|| Authority::generate(ca_term), Ok)?;

        // Until a new CA is trusted, replicas that start need the certificate that the others serve.
        let earlier = stored.as_ref().or(served.filter(|_| has_new_authority));
        let is_good = |identity: &&Identity| match &identity.issuer {
            _ if !identity.leaf.is_for(&self.host) || !identity.is_valid() => false,
            Some(issuer) if *issuer == authority.certificate => is_current(&identity.leaf),
            Some(issuer) => {
                identity.leaf.not_before.max(issuer.not_before) <= earliest
                    && !is_trusted(&authority.certificate)
            }
            None => false,
        };
        let identity = match earlier.filter(is_good) {
            Some(identity) => identity.clone(),
            None => authority.issue(self.hosts(earlier.or(served)), leaf_term)?,
        };

        let contents = Contents { authority, identity };
        if has_new_authority || stored.is_none_or(|stored| stored.leaf != contents.identity.leaf) {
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

    fn hosts(&self, earlier: Option<&Identity>) -> Vec<String> {
        let others =
            earlier.into_iter().flat_map(|identity| identity.leaf.hosts()).filter(|host| *host != self.host);
        std::iter::once(self.host.clone()).chain(others).take(MOST_HOSTS).collect()
    }

    /// An absent Secret reads as an empty one.
    async fn read(&self, rest: &Rest) -> Result<Secret, Error> {
        let Some(raw) = rest.get_opt(&ResourceType::of::<Secret>(), &self.key).await? else {
            return Ok(Secret::default());
        };
        let secret: Secret = remuda_rest::decode_object(raw.as_bytes())
            .map_err(|error| ClientError::new(format_args!("read the Secret {}", self.key), error.into()))?;
        let is_ours = match secret.annotations().get(OWNER) {
            Some(owner) => *owner == self.owner,
            None => secret.data.iter().flatten().all(|(_, value)| value.0.is_empty()),
        };
        if is_ours { Ok(secret) } else { Err(Error::ForeignSecret(self.key.clone())) }
    }

    /// A server-side apply records no value, and a role can limit it to this one name.
    async fn write(&self, rest: &Rest, contents: &Contents, version: Option<String>) -> Result<(), Error> {
        let data = [
            ("ca.crt", Certificate::pem(&contents.cas())),
            ("ca.key", contents.authority.key_pem.clone().into_bytes()),
            ("tls.crt", Certificate::pem([&contents.identity.leaf])),
            ("tls.key", contents.identity.key_pem.clone()),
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

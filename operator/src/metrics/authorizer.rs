//! Decides who may scrape. A TokenReview tells whose bearer token a request has, and a SubjectAccessReview whether that
//! user may `get` the path `/metrics`.

use std::{
    collections::HashMap,
    num::NonZeroU32,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    extract::{Request, State},
    http::{HeaderMap, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use k8s_openapi::{
    ClusterResourceScope,
    api::{
        authentication::v1::{TokenReview, TokenReviewSpec},
        authorization::v1::{NonResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
    },
};
use kube::{Resource, api::PostParams};
use parking_lot::Mutex;
use remuda_rest::{Key, RateLimit, ResourceType, Rest};
use serde::{Serialize, de::DeserializeOwned};
use sha2::{Digest, Sha256};

use super::METRICS_PATH;

/// Both reviews together fit into Prometheus' default scrape timeout.
const REVIEW_TIMEOUT: Duration = Duration::from_secs(4);
const ALLOWED_FOR: Duration = Duration::from_secs(60);
const REFUSED_FOR: Duration = Duration::from_secs(10);
const MOST_TOKENS: usize = 1024;
const LONGEST_TOKEN: usize = 16 << 10;
const REVIEW_EVERY: Duration = Duration::from_millis(200);
const REVIEW_BURST: NonZeroU32 = NonZeroU32::MIN.saturating_add(19);

type TokenDigest = [u8; 32];

/// What the API server said about a token.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Allowed,
    Forbidden,
    Unauthenticated,
}

pub(super) struct Authorizer {
    rest: Rest,
    verdicts: Mutex<Verdicts>,
    /// Limits the reviews of tokens that were allowed last time. Other callers cannot use it up, and so cannot lock out
    /// a scraper that is already at work.
    known_tokens: RateLimit,
    other_tokens: RateLimit,
    warnings: RateLimit,
}

/// The middleware that lets only authorized requests through.
pub(super) async fn authorize(
    State(authorizer): State<Arc<Authorizer>>,
    request: Request,
    next: Next,
) -> Response {
    let verdict = match bearer_token(request.headers()) {
        Some(token) => authorizer.verdict(token).await,
        None => Ok(Verdict::Unauthenticated),
    };
    match verdict {
        Ok(Verdict::Allowed) => next.run(request).await,
        Ok(Verdict::Forbidden) => {
            (StatusCode::FORBIDDEN, "the token's user may not get the non-resource URL /metrics\n")
                .into_response()
        }
        Ok(Verdict::Unauthenticated) => {
            let text = "send a bearer token that the API server accepts\n";
            (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], text).into_response()
        }
        Err(unreviewed) => unreviewed.into_response(),
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let token = token.trim();
    (scheme.eq_ignore_ascii_case("bearer") && (1..=LONGEST_TOKEN).contains(&token.len())).then_some(token)
}

impl Authorizer {
    pub fn new(rest: Rest) -> Self {
        Self {
            rest: rest.with_timeout(REVIEW_TIMEOUT),
            verdicts: Mutex::default(),
            known_tokens: RateLimit::every(REVIEW_EVERY, REVIEW_BURST),
            other_tokens: RateLimit::every(REVIEW_EVERY, REVIEW_BURST),
            warnings: RateLimit::every(Duration::from_secs(60), NonZeroU32::MIN),
        }
    }

    /// The error is the response for a token that could not be reviewed.
    async fn verdict(&self, token: &str) -> Result<Verdict, (StatusCode, &'static str)> {
        let digest = Sha256::digest(token).into();
        let limit = match self.verdicts.lock().get(&digest, Instant::now()) {
            Some(Cached::Fresh(verdict)) => return Ok(verdict),
            Some(Cached::Expired(Verdict::Allowed)) => &self.known_tokens,
            _ => &self.other_tokens,
        };
        if !limit.try_acquire() {
            return Err((StatusCode::TOO_MANY_REQUESTS, "too many tokens need a review; try again later\n"));
        }
        let verdict = self.review(token).await.map_err(|error| {
            if self.warnings.try_acquire() {
                tracing::warn!(
                    "refused a scrape of the metrics, because its token was not reviewed: {error}"
                );
            }
            (
                StatusCode::SERVICE_UNAVAILABLE,
                "the token could not be reviewed; the operator's log says why\n",
            )
        })?;
        self.verdicts.lock().insert(digest, verdict, Instant::now());
        Ok(verdict)
    }

    async fn review(&self, token: &str) -> Result<Verdict, String> {
        // The field is optional before Kubernetes 1.36, and `into` fits both types.
        let spec = TokenReviewSpec { token: token.to_owned().into(), ..Default::default() };
        let review = TokenReview { spec, ..Default::default() };
        let status = self.create(&review).await?.status.filter(|status| status.authenticated == Some(true));
        let Some(user) = status.and_then(|status| status.user) else { return Ok(Verdict::Unauthenticated) };
        let spec = SubjectAccessReviewSpec {
            user: user.username,
            uid: user.uid,
            groups: user.groups,
            extra: user.extra,
            non_resource_attributes: Some(NonResourceAttributes {
                path: Some(METRICS_PATH.to_owned()),
                verb: Some("get".to_owned()),
            }),
            resource_attributes: None,
        };
        let status = self.create(&SubjectAccessReview { spec, ..Default::default() }).await?.status;
        Ok(if status.is_some_and(|status| status.allowed) { Verdict::Allowed } else { Verdict::Forbidden })
    }

    async fn create<K>(&self, review: &K) -> Result<K, String>
    where
        K: Resource<DynamicType = (), Scope = ClusterResourceScope> + Serialize + DeserializeOwned + Sync,
    {
        let (resource, key) = (ResourceType::of::<K>(), Key::cluster(""));
        let answer = self.rest.create(&resource, &key, review, &PostParams::default()).await;
        // The answer may repeat the token, so the error does not say what is wrong with it.
        answer
            .map_err(|error| error.to_string())?
            .decode()
            .map_err(|_| format!("the answer is no {}", K::kind(&())))
    }
}

#[derive(Debug, PartialEq, Eq)]
enum Cached {
    Fresh(Verdict),
    Expired(Verdict),
}

/// The last verdict on each token, and when it expires.
#[derive(Default)]
struct Verdicts(HashMap<TokenDigest, (Verdict, Instant)>);

impl Verdicts {
    fn get(&self, digest: &TokenDigest, now: Instant) -> Option<Cached> {
        let &(verdict, expiry) = self.0.get(digest)?;
        Some(if now < expiry { Cached::Fresh(verdict) } else { Cached::Expired(verdict) })
    }

    /// When the cache is full, a refused token leaves it before any allowed one.
    fn insert(&mut self, digest: TokenDigest, verdict: Verdict, now: Instant) {
        let lifetime = if verdict == Verdict::Allowed { ALLOWED_FOR } else { REFUSED_FOR };
        self.0.insert(digest, (verdict, now + lifetime));
        if self.0.len() > MOST_TOKENS {
            let first =
                self.0.iter().min_by_key(|(_, (verdict, expiry))| (*verdict == Verdict::Allowed, *expiry));
            if let Some((&digest, _)) = first {
                self.0.remove(&digest);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use remuda_rest::__private::RestInternals;

    use super::*;

    fn digest(token: &str) -> TokenDigest {
        Sha256::digest(token).into()
    }

    #[test]
    fn a_refusal_expires_sooner_than_a_permission() {
        let (mut verdicts, now) = (Verdicts::default(), Instant::now());
        verdicts.insert(digest("good"), Verdict::Allowed, now);
        verdicts.insert(digest("bad"), Verdict::Forbidden, now);
        let after = |token, seconds| verdicts.get(&digest(token), now + Duration::from_secs(seconds));
        assert_eq!(after("bad", 9), Some(Cached::Fresh(Verdict::Forbidden)));
        assert_eq!(after("bad", 10), Some(Cached::Expired(Verdict::Forbidden)));
        assert_eq!(after("good", 59), Some(Cached::Fresh(Verdict::Allowed)));
        assert_eq!(after("good", 60), Some(Cached::Expired(Verdict::Allowed)));
    }

    #[test]
    fn refused_tokens_neither_grow_the_cache_nor_push_out_an_allowed_one() {
        let (mut verdicts, now) = (Verdicts::default(), Instant::now());
        verdicts.insert(digest("good"), Verdict::Allowed, now);
        for number in 0..MOST_TOKENS + 100 {
            verdicts.insert(digest(&number.to_string()), Verdict::Unauthenticated, now + 2 * ALLOWED_FOR);
        }
        assert_eq!(verdicts.0.len(), MOST_TOKENS);
        assert_eq!(verdicts.get(&digest("good"), now), Some(Cached::Fresh(Verdict::Allowed)));
    }

    #[tokio::test]
    async fn an_expired_permission_is_reviewed_whatever_strangers_send_and_does_not_outlast_an_outage() {
        let mut authorizer = Authorizer::new(Rest::disconnected());
        authorizer.other_tokens = RateLimit::every(Duration::from_secs(3600), NonZeroU32::MIN);
        authorizer.verdicts.lock().0.insert(digest("good"), (Verdict::Allowed, Instant::now()));
        let code = async |token| authorizer.verdict(token).await.unwrap_err().0.as_u16();
        assert_eq!([code("first").await, code("second").await, code("good").await], [503, 429, 503]);
    }
}

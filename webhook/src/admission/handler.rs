//! Wraps a user's typed defaulter or validator as a [`Handler`], which takes JSON and returns a JSON Patch.

use futures::future::BoxFuture;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    change::{Change, RawChange, Warnings, encode},
    patch::JsonPatch,
    refusal::Refusal,
};

/// Returns the patch for a request. The patch is empty if there is nothing to change.
pub(crate) type Handler =
    Box<dyn Fn(RawChange, Warnings) -> BoxFuture<'static, Result<JsonPatch, Refusal>> + Send + Sync>;

/// Names the future of an async closure that borrows its argument, so that it can be required to be `Send`.
pub trait Defaulter<Argument>: FnOnce(Argument) -> <Self as Defaulter<Argument>>::Future {
    /// What a call returns.
    type Future: Future<Output = Result<(), Refusal>> + Send;
}

impl<Argument, F, Fut> Defaulter<Argument> for F
where
    F: FnOnce(Argument) -> Fut,
    Fut: Future<Output = Result<(), Refusal>> + Send,
{
    type Future = Fut;
}

pub(crate) fn defaulter<K, F>(defaults: F) -> Handler
where
    K: Serialize + DeserializeOwned + Send + 'static,
    F: for<'a> Defaulter<&'a mut Change<K>> + Clone + Send + Sync + 'static,
{
    Box::new(move |request, warnings| {
        let defaults = defaults.clone();
        Box::pin(async move {
            let mut change = Change::<K>::decode(&request, warnings)?;
            let known = encode(&change.object)?;
            let edit: BoxFuture<'_, Result<(), Refusal>> = Box::pin(defaults(&mut change));
            edit.await?;
            let edited = encode(&change.object)?;
            drop(change);
            let text = str::from_utf8;
            JsonPatch::between(text(&request.object)?, text(&known)?, text(&edited)?)
        })
    })
}

pub(crate) fn validator<K, F, Fut>(validate: F) -> Handler
where
    K: DeserializeOwned + Send + 'static,
    F: FnOnce(Change<K>) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<(), Refusal>> + Send + 'static,
{
    Box::new(move |request, warnings| {
        let validate = validate.clone();
        Box::pin(async move {
            let change = Change::decode(&request, warnings)?;
            validate(change).await.map(|()| JsonPatch::default())
        })
    })
}

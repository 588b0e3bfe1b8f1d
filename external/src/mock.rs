//! A [mockall](https://docs.rs/mockall) mock of [`External`], for testing an operator without its provider.

#![allow(missing_docs, clippy::unwrap_used, reason = "mockall's code has these")]

use async_trait::async_trait;
use remuda_generic::Kind;

use crate::{CreateError, Created, Details, External, Id, Observed, Policy, Recovery, Result, Token};

mockall::mock! {
    /// A mock of the calls for objects of the kind `K`, whose resources are `R`s.
    pub External<K: Kind, R: Send + Sync + 'static> {}

    #[async_trait]
    impl<K: Kind, R: Send + Sync + 'static> External for External<K, R> {
        type Object = K;
        type Resource = R;

        fn recovery(&self, object: &K) -> Recovery;
        fn policy(&self, object: &K) -> Policy;
        async fn observe(&self, object: &K, id: &Id, secret: &Details) -> Result<Option<Observed<R>>>;
        async fn create(&self, object: &K, token: &Token, secret: &Details) -> Result<Created, CreateError>;
        async fn update(&self, object: &K, found: &R, secret: &Details) -> Result<()>;
        async fn delete(&self, object: &K, found: &R) -> Result<()>;
        async fn find(&self, object: &K, token: &Token) -> Result<Vec<Id>>;
    }
}

//! Token and access reviews.

use std::sync::Arc;

use k8s_openapi::api::authentication::v1::TokenRequestSpec;
use remuda_authentication_v1::{self as authentication, TokenReview};
use remuda_authorization_v1::{self as authorization, prelude::*};
use serde_json::json;

use crate::controllers::{from_json, namespace, outsider};

#[tokio::test(flavor = "multi_thread")]
async fn a_token_is_issued_reviewed_and_found_to_allow_nothing() {
    let (namespace, factory) = (namespace().await, outsider().await);
    let accounts = remuda_core_v1::new(&factory).service_account();
    let account = accounts
        .create(&from_json(json!({"metadata": {"namespace": namespace, "name": "app"}})))
        .await
        .unwrap();
    let spec: TokenRequestSpec = from_json(json!({"audiences": ["vault"], "expirationSeconds": 600}));
    let token = accounts.create_token(&Key::of(&account), &spec).await.unwrap();
    assert!(
        token.expires.0 > k8s_openapi::jiff::Timestamp::now() && !format!("{token:?}").contains(&token.token)
    );

    let (tokens, access) = (authentication::new(&factory), authorization::new(&factory));
    let review = |audience: &str| from_json(json!({"spec": {"token": token.token, "audiences": [audience]}}));
    let refused = tokens.token_review().create(&review("other")).await.unwrap().status.unwrap();
    assert_ne!(refused.authenticated, Some(true));
    let user = tokens
        .token_review()
        .create(&review("vault"))
        .await
        .unwrap()
        .status
        .unwrap()
        .user
        .unwrap()
        .username
        .unwrap();
    assert_eq!(user, format!("system:serviceaccount:{namespace}:app"));

    let attributes = json!({"namespace": namespace, "verb": "get", "resource": "secrets"});
    let spec = json!({"user": user, "resourceAttributes": attributes});
    let general = access.subject_access_review().create(&from_json(json!({"spec": spec}))).await.unwrap();
    let local = json!({"metadata": {"namespace": namespace}, "spec": spec});
    let local = access.local_subject_access_review().create(&from_json(local)).await.unwrap();
    let own = json!({"spec": {"resourceAttributes": attributes}});
    let own = access.self_subject_access_review().create(&from_json(own)).await.unwrap();
    assert_eq!(
        [general.status, local.status, own.status].map(|status| status.unwrap().allowed),
        [false, false, true]
    );
    let rules = access
        .self_subject_rules_review()
        .create(&from_json(json!({"spec": {"namespace": namespace}})))
        .await;
    assert!(!rules.unwrap().status.unwrap().resource_rules.is_empty());
    let me = tokens.self_subject_review().create(&Default::default()).await.unwrap();
    assert!(me.status.unwrap().user_info.unwrap().groups.unwrap().contains(&"system:masters".to_owned()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_review_can_be_mocked() {
    let mut reviews = authentication::MockTokenReviewClient::new();
    reviews.expect_create().once().returning(|_| Ok(from_json(json!({"status": {"authenticated": true}}))));
    let reviews: authentication::TokenReviewClient = Arc::new(reviews);
    let mut group = authentication::MockInterface::new();
    group.expect_token_review().return_const(reviews);
    let answer =
        authentication::Interface::token_review(&group).create(&TokenReview::default()).await.unwrap();
    assert_eq!(answer.status.unwrap().authenticated, Some(true));
}

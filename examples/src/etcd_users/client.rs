//! A small client of etcd's JSON gateway.

use std::sync::Arc;

use http::{Request, StatusCode, Uri, header::AUTHORIZATION};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// etcd answered, and did nothing.
    #[error("etcd refused: {0}")]
    Refused(String),
    /// etcd may or may not have carried out the call.
    #[error("no clear answer from etcd: {0}")]
    Unclear(String),
}

/// An etcd, and the password of its user `root`.
#[derive(Clone)]
pub struct Etcd {
    /// kube's client serves as a plain HTTP client here, which saves a dependency.
    http: kube::Client,
    root_password: Arc<str>,
}

/// The calls of one user who has logged in.
pub struct Session<'a> {
    etcd: &'a Etcd,
    token: Option<String>,
}

impl Etcd {
    /// Makes no request yet.
    pub fn new(url: Uri, root_password: &str) -> Result<Self, kube::Error> {
        Ok(Self { http: kube::Config::new(url).try_into()?, root_password: root_password.into() })
    }

    /// Logs in as `root`.
    pub async fn root(&self) -> Result<Session<'_>, Error> {
        let session = self.log_in("root", &self.root_password).await?;
        session.ok_or_else(|| Error::Refused("the password of root is wrong".into()))
    }

    /// `None` if the user does not exist, or has another password.
    pub async fn log_in(&self, name: &str, password: &str) -> Result<Option<Session<'_>>, Error> {
        let anonymous = Session { etcd: self, token: None };
        match anonymous.call("auth/authenticate", json!({"name": name, "password": password})).await {
            Ok(answer) => {
                Ok(Some(Session { etcd: self, token: answer["token"].as_str().map(str::to_owned) }))
            }
            Err(Error::Refused(why)) if why.contains("invalid user ID or password") => Ok(None),
            Err(error) => Err(error),
        }
    }
}

impl Session<'_> {
    /// Calls a method such as `auth/user/add`.
    pub async fn call(&self, method: &str, body: Value) -> Result<Value, Error> {
        let unclear = |error: &dyn std::fmt::Display| Error::Unclear(error.to_string());
        let request = Request::post(format!("/v3/{method}"));
        let request = self.token.iter().fold(request, |request, token| request.header(AUTHORIZATION, token));
        let request = request.body(body.to_string().into_bytes().into()).map_err(|error| unclear(&error))?;
        let response = self.etcd.http.send(request).await.map_err(|error| unclear(&error))?;
        let status = response.status();
        let body = response.into_body().collect_bytes().await.map_err(|error| unclear(&error))?;
        let answer: Value = serde_json::from_slice(&body).map_err(|_| unclear(&status))?;
        let message = answer["message"].as_str().unwrap_or(status.as_str());
        match status.as_u16() {
            _ if status == StatusCode::OK => Ok(answer),
            400..=407 | 409..=429 => Err(Error::Refused(message.to_owned())),
            _ => Err(unclear(&message)),
        }
    }

    /// Reads a user or a role. `None` if etcd says that it does not exist.
    pub async fn get<T: DeserializeOwned>(&self, method: &str, body: Value) -> Result<Option<T>, Error> {
        match self.call(method, body).await {
            Ok(answer) => serde_json::from_value(answer).map_err(|error| Error::Unclear(error.to_string())),
            Err(Error::Refused(why)) if why.ends_with("name not found") => Ok(None),
            Err(error) => Err(error),
        }
    }
}

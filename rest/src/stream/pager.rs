//! Lists objects page by page, and recovers when a continue token expires.

use std::time::Duration;

use kube::{api::ListParams, core::ListMeta};
use serde::Deserialize;

use super::{Frame, Framer, Objects};
use crate::{DecodeError, Representation, ResourceType, Rest, Result, decode, retry::doubled};

/// After this many expired tokens, the list is requested without a limit.
const PAGED_TRIES: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(200);

/// How the request for a page ended.
pub enum PageEnd {
    /// More pages follow.
    More(ListMeta),
    /// That was the last page.
    Last(ListMeta),
    /// The continue token had expired, so the next page is the first one again.
    Restarted,
}

/// A list in progress.
pub struct Pager<'a> {
    rest: &'a Rest,
    resource: &'a ResourceType,
    namespace: Option<&'a str>,
    params: ListParams,
    representation: Representation,
    expiries: u32,
    may_change_version: bool,
}

impl<'a> Pager<'a> {
    /// Lists one namespace, or all. `params.limit` is the size of a page.
    pub fn new(
        rest: &'a Rest,
        resource: &'a ResourceType,
        namespace: Option<&'a str>,
        params: ListParams,
        representation: Representation,
    ) -> Self {
        Self { rest, resource, namespace, params, representation, expiries: 0, may_change_version: false }
    }

    /// After an expired token, continues from the same key at the latest resourceVersion, if the server offers that.
    /// The pages are then not one consistent snapshot.
    #[must_use]
    pub fn inconsistent(self) -> Self {
        Self { may_change_version: true, ..self }
    }

    /// Passes each item of the next page to `item`.
    pub async fn next_page(
        &mut self,
        mut item: impl FnMut(Frame<'_>) -> Result<(), DecodeError>,
    ) -> Result<PageEnd> {
        let mut page = self.read_page(&mut item).await;
        if let Err(error) = &page
            && error.is_expired()
            && self.expiries < PAGED_TRIES
            && self.params.continue_token.take().is_some()
        {
            if !self.may_change_version {
                tracing::debug!(%error, "starting the list again");
                self.expiries += 1;
                self.params.limit = self.params.limit.filter(|_| self.expiries < PAGED_TRIES);
                tokio::time::sleep(doubled(FIRST_PAUSE, self.expiries)).await;
                return Ok(PageEnd::Restarted);
            }
            self.params.continue_token =
                error.status().and_then(|status| status.metadata.as_ref()?.continue_.clone());
            page = self.read_page(&mut item).await;
        }
        let page = page?;
        self.params.continue_token = page.continue_.clone().filter(|token| !token.is_empty());
        Ok(if self.params.continue_token.is_some() { PageEnd::More(page) } else { PageEnd::Last(page) })
    }

    /// Requests one page. Unlike [`Pager::next_page`], it neither moves on nor recovers from an expired token.
    pub async fn read_page(
        &self,
        mut item: impl FnMut(Frame<'_>) -> Result<(), DecodeError>,
    ) -> Result<ListMeta> {
        #[derive(Deserialize)]
        struct Envelope {
            #[serde(default)]
            metadata: ListMeta,
        }
        let body =
            self.rest.open_list(self.resource, self.namespace, &self.params, self.representation).await?;
        let mut objects =
            Objects { body, framer: Framer::new(true), chunk_timeout: Some(self.rest.timeout()) };
        while let Some(range) = objects.next().await? {
            item(objects.framer.frame(range)).map_err(|error| objects.body.fail(error.into()))?;
            tokio::task::coop::consume_budget().await;
        }
        let envelope = decode::<Envelope>(objects.framer.envelope());
        Ok(envelope.map_err(|error| objects.body.fail(error.into()))?.metadata)
    }
}

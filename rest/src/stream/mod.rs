//! Reads a list or a watch one object at a time, as the response arrives.

mod brackets;
mod framer;
mod metadata;
mod pager;

use std::{ops::Range, time::Duration};

pub use framer::Frame;
use framer::{Framer, LARGEST_OBJECT};
use kube::core::Status;
pub use metadata::{only_annotations, without_managed_fields};
pub use pager::{PageEnd, Pager};
use serde::Deserialize;

use crate::{BodyStream, ErrorKind, Result, decode};

/// The top-level objects of a watch, or the items of a list.
struct Objects {
    body: BodyStream,
    framer: Framer,
    /// For a list, how long each chunk may take to arrive. The list as a whole has no deadline.
    chunk_timeout: Option<Duration>,
}

impl Objects {
    async fn next(&mut self) -> Result<Option<Range<usize>>> {
        loop {
            if let Some(range) = self.framer.advance() {
                return Ok(Some(range));
            }
            match self.chunk_timeout {
                Some(timeout) => self.body.allow(timeout),
                None => self.framer.relax(),
            }
            let problem = match self.body.chunk().await? {
                Some(chunk) if self.framer.feed(&chunk) => continue,
                Some(_) => format!("an object is over {} MiB", LARGEST_OBJECT >> 20),
                None if self.framer.is_between_values() => return Ok(None),
                None => "the answer ended in the middle of an object".to_owned(),
            };
            return Err(self.body.fail(ErrorKind::Connection(problem)));
        }
    }
}

/// The `type` of a watch event.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum EventType {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

/// One watch event. It borrows from the watch's buffer.
#[derive(Deserialize)]
pub struct RawEvent<'a, Outline> {
    pub r#type: EventType,
    /// The object, decoded from [`Frame::outline`].
    #[serde(rename = "object")]
    pub outline: Outline,
    /// The whole object.
    #[serde(skip)]
    pub json: &'a [u8],
}

/// The events of an open watch.
pub struct WatchEvents(Objects);

impl WatchEvents {
    pub fn new(body: BodyStream) -> Self {
        Self(Objects { body, framer: Framer::new(false), chunk_timeout: None })
    }

    /// The response.
    pub fn body(&self) -> &BodyStream {
        &self.0.body
    }

    /// The response, to change its deadline.
    pub fn body_mut(&mut self) -> &mut BodyStream {
        &mut self.0.body
    }

    /// The next event, or `None` when the server ends the watch. An `ERROR` event becomes an error. Safe to cancel.
    pub async fn next<'a, Outline: Deserialize<'a>>(&'a mut self) -> Result<Option<RawEvent<'a, Outline>>> {
        let Some(range) = self.0.next().await? else { return Ok(None) };
        let Objects { body, framer, .. } = &mut self.0;
        let Frame { outline, inner: json, .. } = framer.frame(range);
        let event: RawEvent<'_, Outline> = decode(outline).map_err(|error| body.fail(error.into()))?;
        if event.r#type == EventType::Error {
            let status: Status = decode(json).map_err(|error| body.fail(error.into()))?;
            return Err(body.fail(ErrorKind::Refused(status.boxed())));
        }
        Ok(Some(RawEvent { json, ..event }))
    }
}

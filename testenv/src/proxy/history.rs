//! The fault proxy's record of the requests that it has received, which tests count and inspect.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, BufRead, BufReader, Write},
    path::PathBuf,
    time::Instant,
};

use http::Method;

use super::Match;

const RECENT: usize = 10_000;

/// A request that reached a [`FaultProxy`](super::FaultProxy).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ProxiedRequest {
    /// The HTTP method.
    pub method: Method,
    /// The path, as sent.
    pub path: String,
    /// The query as sent, without the `?`. Empty if there was none.
    pub query: String,
    /// The first `User-Agent` header, which is the one that the API server uses.
    pub user_agent: Option<String>,
    /// Whether the request asked only for the objects' metadata.
    pub is_metadata_only: bool,
    /// When the request arrived.
    pub at: Instant,
}

impl ProxiedRequest {
    /// Whether this request matches `matcher`.
    pub fn matches(&self, matcher: &Match) -> bool {
        matcher.matches(&self.method, &self.path, &self.query)
    }
}

/// All requests so far. The oldest move to a file, so that memory is bounded and counts stay exact.
pub(super) struct History {
    recent: VecDeque<ProxiedRequest>,
    path: PathBuf,
    older: File,
}

impl History {
    pub(super) fn new(path: PathBuf) -> io::Result<Self> {
        Ok(Self { recent: VecDeque::new(), older: File::create(&path)?, path })
    }

    pub(super) fn record(&mut self, request: ProxiedRequest) {
        self.recent.push_back(request);
        if self.recent.len() > RECENT {
            let ProxiedRequest { method, path, query, .. } = &self.recent[0];
            match self.older.write_all(format!("{method} {path} {query}\n").as_bytes()) {
                Ok(()) => drop(self.recent.pop_front()),
                Err(error) => {
                    tracing::warn!(%error, "cannot write the proxy's older requests; keeping them in memory")
                }
            }
        }
    }

    pub(super) fn recent(&self) -> Vec<ProxiedRequest> {
        self.recent.iter().cloned().collect()
    }

    pub(super) fn count(&self, matcher: &Match) -> usize {
        let older = self.count_older(matcher).unwrap_or_else(|error| {
            tracing::error!(%error, "cannot read the proxy's older requests; the count leaves them out");
            0
        });
        older + self.recent.iter().filter(|request| request.matches(matcher)).count()
    }

    fn count_older(&self, matcher: &Match) -> io::Result<usize> {
        let mut count = 0;
        for line in BufReader::new(File::open(&self.path)?).lines() {
            if let [method, path, query] = line?.splitn(3, ' ').collect::<Vec<_>>()[..] {
                count +=
                    usize::from(matcher.matches(&method.parse().map_err(io::Error::other)?, path, query));
            }
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_stay_exact_past_what_memory_keeps() {
        let folder = tempfile::tempdir().unwrap();
        let mut history = History::new(folder.path().join("older")).unwrap();
        for index in 0..RECENT + 100 {
            let (method, query) =
                if index % 2 == 0 { (Method::PUT, "") } else { (Method::GET, "watch=true") };
            let path = format!("/api/v1/nodes/{index}");
            history.record(ProxiedRequest {
                method,
                path,
                query: query.into(),
                user_agent: None,
                is_metadata_only: false,
                at: Instant::now(),
            });
        }
        assert_eq!(history.recent().len(), RECENT);
        assert_eq!(history.recent()[0].path, "/api/v1/nodes/100");
        assert_eq!(history.count(&Match::writes()), RECENT / 2 + 50);
        assert_eq!(history.count(&Match::watch()), RECENT / 2 + 50);
    }
}

//! Small helpers that the whole crate uses.

use crate::{Result, error::Context};

/// `N` bytes from the operating system's random generator, in hexadecimal.
pub(crate) fn random_hex<const N: usize>() -> Result<String> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).cannot("get random bytes")?;
    Ok(hex::encode(bytes))
}

/// Runs blocking work off the async runtime's threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.cannot("finish a background task")?
}

/// Implements `Debug` with only the given field or method, so that no credential is printed.
macro_rules! debug_with {
    ($type:ident $(<$lifetime:lifetime>)?, $shown:ident $($call:tt)?) => {
        impl std::fmt::Debug for $type $(<$lifetime>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($type)).field(stringify!($shown), &self.$shown $($call)?).finish_non_exhaustive()
            }
        }
    };
}
pub(crate) use debug_with;

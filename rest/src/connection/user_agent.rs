//! The `User-Agent` header, from which the API server also takes the default field manager.

use std::{env, sync::LazyLock};

use http::HeaderValue;

/// The longest field manager that the server takes.
const LONGEST_NAME: usize = 128;

/// The executable's file name, cut down to the characters and the length that a field manager may have.
pub fn program_name() -> &'static str {
    static NAME: LazyLock<String> = LazyLock::new(|| {
        let path = env::current_exe().unwrap_or_default();
        let file = path.file_name().unwrap_or_default().to_string_lossy();
        file.chars().filter(char::is_ascii_graphic).take(LONGEST_NAME).collect()
    });
    if NAME.is_empty() { "remuda" } else { NAME.as_str() }
}

/// Has client-go's format, in which `v0.0.0` stands for an unknown version. The server uses the part before the first
/// `/` as the field manager of a write that names none.
pub(crate) static USER_AGENT: LazyLock<HeaderValue> = LazyLock::new(|| {
    let name = program_name();
    let text = format!(
        "{name}/v0.0.0 ({}/{}) remuda/{}",
        env::consts::OS,
        env::consts::ARCH,
        env!("CARGO_PKG_VERSION")
    );
    HeaderValue::try_from(text).unwrap_or(HeaderValue::from_static("remuda"))
});

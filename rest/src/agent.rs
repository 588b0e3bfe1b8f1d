//! How the program names itself to the server.

use std::{env, sync::LazyLock};

use http::HeaderValue;

/// The longest field manager that the server takes.
const LONGEST_NAME: usize = 128;

/// The executable's file name, as far as a field manager can hold it.
pub fn program_name() -> &'static str {
    static NAME: LazyLock<String> = LazyLock::new(|| {
        let path = env::current_exe().unwrap_or_default();
        let file = path.file_name().unwrap_or_default().to_string_lossy();
        file.chars().filter(char::is_ascii_graphic).take(LONGEST_NAME).collect()
    });
    if NAME.is_empty() { "remuda" } else { NAME.as_str() }
}

/// In client-go's form, where `v0.0.0` stands for a program whose version is not known. The server takes what comes
/// before the first `/` as the field manager of a write that names none.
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

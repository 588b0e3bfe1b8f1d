//! Crash-tests the `website` operator on a server of its own. The code is in `src/explore.rs`.

#[tokio::main]
async fn main() -> std::process::ExitCode {
    remuda_examples::explore::main(std::env::args_os()).await
}

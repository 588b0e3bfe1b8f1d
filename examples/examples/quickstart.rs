//! Runs a controller on a control plane of its own. The code is in `src/quickstart.rs`.

#[tokio::main]
async fn main() -> std::process::ExitCode {
    remuda_examples::quickstart::main().await
}

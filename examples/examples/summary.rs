//! Keeps a summary ConfigMap beside labelled Deployments. The code is in `src/summary.rs`.

#[tokio::main]
async fn main() -> std::process::ExitCode {
    remuda_examples::summary::main(std::env::args_os()).await
}

//! Copies labelled ConfigMaps to the clusters that Secrets describe. The code is in `src/copier.rs`.

#[tokio::main]
async fn main() -> std::process::ExitCode {
    remuda_examples::copier::main(std::env::args_os()).await
}

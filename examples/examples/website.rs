//! A whole operator with its own CRD. The code is in `src/website/`, and the manifests in `manifests/website/`.

#[tokio::main]
async fn main() -> std::process::ExitCode {
    remuda_examples::website::main(std::env::args_os()).await
}

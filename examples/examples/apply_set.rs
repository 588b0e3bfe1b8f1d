//! Applies a file of objects as one set. See `--help`.

#[tokio::main]
async fn main() -> std::process::ExitCode {
    remuda_examples::apply_set::main(std::env::args_os()).await
}

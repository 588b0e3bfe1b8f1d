//! A per-node agent for Harvester's CloudInit, Ksmtuned and NodeConfig. The code is in `src/node_manager/`.

#[tokio::main]
async fn main() -> std::process::ExitCode {
    remuda_examples::node_manager::main(std::env::args_os()).await
}

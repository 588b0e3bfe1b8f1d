//! Manages the users and roles of an etcd outside the cluster. The code is in `src/etcd_users`.

#[tokio::main]
async fn main() -> std::process::ExitCode {
    remuda_examples::etcd_users::main(std::env::args_os()).await
}

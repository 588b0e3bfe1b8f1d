//! Runs the example that its first argument names, so that tests have each as a process without building them all.

use std::process::ExitCode;

#[tokio::main]
async fn main() -> ExitCode {
    let args = || std::env::args_os().skip(1);
    match args().next().as_ref().and_then(|name| name.to_str()) {
        Some("apply_set") => remuda_examples::apply_set::main(args()).await,
        Some("copier") => remuda_examples::copier::main(args()).await,
        Some("etcd_users") => remuda_examples::etcd_users::main(args()).await,
        Some("explore") => remuda_examples::explore::main(args()).await,
        Some("gen") => {
            tokio::task::spawn_blocking(move || remuda_gen::main(args())).await.unwrap_or(ExitCode::FAILURE)
        }
        Some("node_manager") => remuda_examples::node_manager::main(args()).await,
        Some("quickstart") => remuda_examples::quickstart::main().await,
        Some("replica") => remuda_tests::replica::main(args()).await,
        Some("retire") => retire(std::env::args().skip(2).collect()).await,
        Some("summary") => remuda_examples::summary::main(args()).await,
        Some("unheard") => remuda_tests::unheard::main(args()).await,
        Some("website") => remuda_examples::website::main(args()).await,
        other => {
            eprintln!("there is no example named {other:?}");
            ExitCode::FAILURE
        }
    }
}

/// Retires the version that the second argument names, of the CRD that the first does.
async fn retire(args: Vec<String>) -> ExitCode {
    tracing_subscriber::fmt().with_ansi(false).with_writer(std::io::stderr).init();
    let Ok(factory) = remuda_generic::SharedControllerFactory::try_default().await else {
        return ExitCode::FAILURE;
    };
    remuda_operator::retire_version(&factory, &args[0], &args[1]);
    factory.run(std::future::pending()).await.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

//! The `remuda-gen` program. The library beside it does the work.

fn main() -> std::process::ExitCode {
    remuda_gen::main(std::env::args_os())
}

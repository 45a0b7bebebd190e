//! The `preheat` command.

fn main() -> std::process::ExitCode {
    preheat::main()
}

fn main() -> std::process::ExitCode {
    spotrunner_agent::main(std::env::args_os().skip(1))
}

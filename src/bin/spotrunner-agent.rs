fn main() -> std::process::ExitCode {
    spotrunner::agent_main(std::env::args_os().skip(1))
}

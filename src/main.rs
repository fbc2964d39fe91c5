fn main() -> std::process::ExitCode {
    spotrunner::main()
}

//! Runs a command that calls Google.

use std::{io, process::ExitCode};

/// Prints the error, if any, and turns it into an exit code.
pub fn run(command: impl Future<Output = anyhow::Result<ExitCode>>) -> ExitCode {
    // Compressing the agent blocks, which takes this kind of runtime.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let result = runtime.map_err(Into::into).and_then(|runtime| {
        // Shutting it down drops Google's token refresher, which makes a call still under way panic.
        std::mem::ManuallyDrop::new(runtime).block_on(command)
    });
    result.unwrap_or_else(|error| {
        if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
            eprintln!("error: {error:#}");
        }
        ExitCode::FAILURE
    })
}

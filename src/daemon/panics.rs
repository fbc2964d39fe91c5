//! Ends the process on a panic that is not one job's own. A restart is safe, and a manager with a dead task is not.

use std::{panic, process};

use spotrunner_manager::is_panic_contained;

/// `EX_SOFTWARE`.
const STATUS: i32 = 70;

/// Comes after the hook that logs the panic.
pub fn end_the_process() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if is_panic_contained() {
            // The message may quote the job's text, and so a secret.
            let panic = panic.location().map(|location| format!("panicked at {location}"));
            return tracing::error!(panic, "spotrunner met a bug");
        }
        report(panic);
        process::exit(STATUS);
    }));
}

#[cfg(test)]
mod tests {
    use std::{env, process::Command};

    use spotrunner_manager::contain;

    use super::*;

    const IS_CHILD: &str = "SPOTRUNNER_TEST_PANICS";

    #[tokio::test(flavor = "multi_thread")]
    async fn a_jobs_panic_passes_and_any_other_ends_the_process() {
        if env::var_os(IS_CHILD).is_some() {
            end_the_process();
            let _ = tokio::spawn(contain(async { panic!("in a job") })).await;
            println!("outlived the job");
            let _ = tokio::spawn(async { panic!("elsewhere") }).await;
            return;
        }
        let mut child = Command::new(env::current_exe().unwrap());
        let ended = child.args(["a_jobs_panic_passes", "--nocapture"]).env(IS_CHILD, "").output().unwrap();
        assert!(String::from_utf8_lossy(&ended.stdout).contains("outlived the job"));
        let reports = String::from_utf8_lossy(&ended.stderr);
        assert!(reports.contains("elsewhere") && !reports.contains("in a job"), "{reports}");
        assert_eq!(ended.status.code(), Some(STATUS));
    }
}

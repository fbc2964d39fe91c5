//! `machine ssh --job`: from a job's id to a shell in its container.

use std::io::{self, IsTerminal};

use anyhow::Context;

use super::fleet::{Fleet, Machine};

const LABEL: &str = "label=com.gitlab.gitlab-runner";
const SHELL: &str = "command -v bash >/dev/null && exec bash; exec sh";

/// The words of a plain `machine ssh` that lead there: the builder, ssh's options and a command.
pub fn way_into(fleet: &Fleet, job: u64, command: &[String]) -> anyhow::Result<Vec<String>> {
    let has_job = |machine: &Machine| {
        machine.record().is_some_and(|it| it.end.is_none() && it.occupants.iter().any(|it| it.job_id == Some(job)))
    };
    let builder = fleet.builders()?.into_iter().find(has_job).with_context(|| {
        format!(
            "no builder runs or holds job {job}. `spotrunner jobs {job}` says what became of it. To keep a job that \
             fails, set its variable SPOTRUNNER_HOLD_ON_FAILURE, and the runner's max_hold"
        )
    })?;
    // As with ssh, the words of a command are joined for a shell.
    let inside = if command.is_empty() { SHELL.into() } else { command.join(" ") };
    let inside = shlex::try_quote(&format!(r#"cd "$CI_PROJECT_DIR"; {inside}"#))?.into_owned();
    let has_terminal = io::stdin().is_terminal() && io::stdout().is_terminal();
    let (ssh_flag, docker_flags) = if has_terminal { ("-t", "-it") } else { ("-T", "-i") };
    let remote = format!(
        r#"id=$(sudo -n docker ps -q -f {LABEL}.job.id={job} -f {LABEL}.type=build </dev/null | head -n 1)
[ -n "$id" ] || {{ echo "error: job {job} has no running container now; try again once its script runs" >&2; exit 1; }}
exec sudo -n docker exec {docker_flags} "$id" sh -c {inside}"#
    );
    Ok(vec![builder.name.name, ssh_flag.into(), remote])
}

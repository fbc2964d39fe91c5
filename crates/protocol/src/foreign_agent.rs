//! Finds the agent for builders whose processor is not the manager's.

use std::{env, fs::File, path::PathBuf};

pub fn find_foreign_agent(architecture: &str) -> Result<(PathBuf, File), String> {
    let path = env::current_exe().unwrap_or_default().with_file_name(format!("spotrunner-agent-{architecture}"));
    let file = File::open(&path).map_err(|error| {
        format!(
            "{architecture} builders need an agent built for them, and {} cannot be read: {error}. \
             Copy spotrunner-agent from this release's {architecture} build to that name",
            path.display()
        )
    })?;
    Ok((path, file))
}

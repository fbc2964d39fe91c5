//! One image for the jobs and both runners' helpers, and the removal of all that was made from it.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use crate::{
    harness::docker::{self, TOOLS, docker, output_of},
    session::mark,
};

const HELPER: &str = "gitlab-runner-helper";
/// gitlab-runner starts its helper container with this command, and sends it a script.
const HELPERS_SHELL: (&str, &str) = ("gitlab-runner-build", "#!/bin/sh\numask 0 && exec bash\n");

pub struct Image {
    pub name: String,
}

impl Image {
    /// The tests' image with bash and git, and the peer's helper if there is one.
    pub fn load(helper: Option<&Path>) -> anyhow::Result<Self> {
        let folder = tempfile::tempdir()?;
        let (archive, programs) = (folder.path().join("image.tar"), folder.path().join("usr/bin"));
        fs::copy(docker::archive(TOOLS), &archive)?;
        if let Some(helper) = helper {
            fs::create_dir_all(&programs)?;
            fs::copy(helper, programs.join(HELPER))?;
            fs::write(programs.join(HELPERS_SHELL.0), HELPERS_SHELL.1)?;
            fs::set_permissions(programs.join(HELPERS_SHELL.0), fs::Permissions::from_mode(0o755))?;
            let added = [HELPER, HELPERS_SHELL.0].map(|name| format!("./usr/bin/{name}"));
            output_of(Command::new("tar").args(["--append", "--file=image.tar"]).args(added).current_dir(&folder));
        }
        let name = format!("spotrunner-bench/{}:1", mark());
        docker(&["import", "--change=CMD [\"sh\"]", &archive.to_string_lossy(), &name]);
        Ok(Self { name })
    }

    /// For `[runners.docker]`. More keys may follow it.
    pub fn table(&self) -> String {
        let images = format!("image = {0:?}\nhelper_image = {0:?}", self.name);
        format!("[runners.docker]\n{images}\npull_policy = 'if-not-present'\nvolumes = ['/cache']\n")
    }

    /// Running or not.
    pub fn containers(&self) -> String {
        docker(&["ps", "--all", "--quiet", "--filter", &format!("ancestor={}", self.name)])
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        let remove = |command: &[&str], names: String| {
            (!names.is_empty()).then(|| docker(&[command, &names.lines().collect::<Vec<_>>()].concat()))
        };
        remove(&["rm", "--force", "--volumes"], self.containers());
        for filter in [format!("label=spotrunner.manager={}", mark()), format!("name=runner-{}-", mark())] {
            remove(&["volume", "rm"], docker(&["volume", "ls", "--quiet", "--filter", &filter]));
        }
        docker(&["image", "rm", &self.name]);
    }
}

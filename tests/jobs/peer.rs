//! Caches both ways with gitlab-runner itself, which `GITLAB_RUNNER` must name. Run with `--ignored`.

use std::{env, fs, path::Path, process::Command};

use serde_json::json;

use crate::{
    artifacts::{CHECK_FILES, FILES_INTACT, MAKE_FILES},
    harness::docker::output_of,
    runner::{Checks, Runner, bare},
};

#[test]
#[ignore = "needs a gitlab-runner binary, named in GITLAB_RUNNER"]
fn each_runner_reads_the_others_caches() {
    let peer = env::var("GITLAB_RUNNER").expect("GITLAB_RUNNER names a gitlab-runner binary");
    let runner = Runner::unstarted(false);
    let bucket = runner.bucket("Shared = true");
    let runner = runner.started(&bucket, "");
    let job = |script, key: &str| {
        bare([script]).variable("GIT_STRATEGY", "empty").with(json!({"cache": [{"key": key, "paths": ["out"]}]}))
    };
    runner.passes(job(MAKE_FILES, "ours"));
    fs::write(runner.path("ours.zip"), &runner.google.storage.objects()["caches/project/1/ours"]).unwrap();

    for fastzip in ["false", "true"] {
        let run = |folder: &Path, script: &str| {
            fs::create_dir_all(folder).unwrap();
            let mut command = Command::new("bash");
            output_of(
                command.args(["-ec", script]).current_dir(folder).env("PEER", &peer).env("FF_USE_FASTZIP", fastzip),
            )
        };
        let read = format!("$PEER cache-extractor --file ../ours.zip >&2; {CHECK_FILES}");
        assert_eq!(run(&runner.path(format!("reads-{fastzip}")), &read), FILES_INTACT);

        let folder = runner.path(format!("writes-{fastzip}"));
        run(&folder, &format!("{MAKE_FILES}; $PEER cache-archiver --file cache.zip --path out"));
        runner
            .google
            .storage
            .put(&format!("caches/project/1/theirs-{fastzip}"), fs::read(folder.join("cache.zip")).unwrap());
        runner.passes(job(CHECK_FILES, &format!("theirs-{fastzip}"))).shows(&[FILES_INTACT]);
    }
}

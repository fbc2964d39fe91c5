//! The shell that a job's commands run in, and the log that they make.

use serde_json::json;

use crate::{
    harness::{FakeJob, docker::BUSYBOX},
    images,
    runner::{Checks, Runner, bare, in_image, with_both_executors},
};

with_both_executors!(stages_run_in_order_each_in_its_section, one_shell_runs_all_commands_and_reports_its_exit_code);

fn stages_run_in_order_each_in_its_section(in_docker: bool) {
    let hooks = "pre_build_script = 'FROM_PRE=set; echo pre'\npost_build_script = 'echo \"post $FROM_SCRIPT\"'";
    let runner = Runner::unstarted(in_docker).started(hooks, "volumes = ['/cache']");
    let first = runner.passes(FakeJob::new(["echo artifact | tee over-both"]).artifacts(&["over-both"]));
    let quiet = ["prepare_executor", "prepare_script", "get_sources", "step_script"];
    assert_eq!(first.sections(), [&quiet[..], &["upload_artifacts_on_success", "cleanup_file_variables"]].concat());

    let paths = ["over-both", "README.md"];
    runner.passes(FakeJob::new(["echo cache | tee over-both README.md"]).cache("key", &paths));
    let steps = json!([
        {"name": "script", "script": ["echo $FROM_PRE $(cat over-both README.md)", "FROM_SCRIPT=result"]},
        {"name": "release", "script": ["echo 'released $CI_JOB_NAME'"]},
        {"name": "after_script", "script": ["echo \"after [$FROM_SCRIPT] $CI_JOB_STATUS\""]},
    ]);
    let job = runner.passes(
        FakeJob::new([""]).needs(first.id).cache("key", &paths).artifacts(&paths).with(json!({"steps": steps})),
    );
    job.shows(&["pre", "set artifact cache", "post result", "pre", "released test", "post ", "after [] success"]);
    let all = "prepare_executor prepare_script get_sources restore_cache download_artifacts step_script step_release \
        after_script archive_cache upload_artifacts_on_success cleanup_file_variables";
    assert_eq!(job.sections().join(" "), all);
    assert!(job.log().ends_with("\nJob succeeded\n"));
}

fn one_shell_runs_all_commands_and_reports_its_exit_code(in_docker: bool) {
    let runner = Runner::unstarted(in_docker).started("post_build_script = 'echo not reached'", "");
    let job = runner.run(FakeJob::new([
        "  greet() { echo \"hello $1\"; }; mkdir d; cd d  ",
        "greet \"${PWD##*/}\"\nwords=(a b); echo \"bash ${words[1]}\"",
        "echo \"stdin [$(cat)]\"; test -t 1 || echo no terminal",
        "echo on stderr >&2",
        "printf 'section_start:1:own\\r\\e[0Kmine\\nsection_end:2:own\\r\\e[0K\\n'",
        "printf 'bad \\377 byte\\n'",
        "(exit 42) | cat",
        "echo not reached",
    ]));
    job.shows(&[
        "$ greet() { echo \"hello $1\"; }; mkdir d; cd d",
        "$ greet \"${PWD##*/}\" # collapsed multi-line command",
    ])
    .shows(&["hello d", "bash b", "stdin []", "no terminal", "mine", "bad \u{fffd} byte"])
    .lacks(&["not reached"])
    .failed_as("script_failure");
    assert_eq!(job.exit_code, Some(42));
    assert!(job.log().ends_with("\nERROR: Job failed: exit code 42\n") && job.sections().contains(&"own".into()));
    let trace = String::from_utf8(job.trace).unwrap();
    assert!(trace.contains("Z 01E on stderr\n") && trace.contains("Z 01O \x1b[32;1m$ echo on stderr >&2\x1b[0;m\n"));
    assert!(trace.split_terminator('\n').all(|line| chrono::DateTime::parse_from_rfc3339(&line[..27]).is_ok()));
}

#[test]
fn flags_change_the_logs_look_and_the_config_has_the_last_word() {
    let runner = Runner::shell("[runners.feature_flags]\nFF_SCRIPT_SECTIONS = true");
    let job = bare(["echo one\necho two", "printf unfinished"]).variable("FF_TIMESTAMPS", "false");
    let job = runner.passes(job.variable("FF_SCRIPT_SECTIONS", "false").variable("FF_FROM_THE_FUTURE", "1"));
    job.shows(&["$ echo one", "echo two", "one", "two", "unfinished"]);
    assert!(job.sections().contains(&"section_script_step_0[hide_duration=true,collapsed=true]".into()));
    assert!(!String::from_utf8_lossy(&job.trace).contains("Z 0"));

    let without_sections = runner.passes(bare(["true"]).with(json!({"features": {"trace_sections": false}})));
    assert_eq!(without_sections.sections(), [""; 0]);
}

#[test]
fn the_log_stops_at_its_limit_and_the_job_goes_on() {
    let runner = Runner::shell("output_limit = 8");
    let job = runner.passes(bare(["yes €€€ | head -n 100000 || true", "echo beyond | tee made"]).artifacts(&["made"]));
    job.says(&["Job's log exceeded limit of 8192 bytes."]).lacks(&["beyond", "\u{fffd}"]).shows(&["Job succeeded"]);
    assert!(job.trace.len() < 9000 && job.artifacts.contains_key("archive"));
}

#[test]
fn a_debug_trace_shows_exports_but_no_secret_unless_the_runner_forbids_it() {
    let job =
        || bare(["true"]).variable("CI_DEBUG_TRACE", "true").variable_with("HIDDEN", "hunter2-hunter2", &["masked"]);
    Runner::shell("").passes(job()).says(&["+ export CI_DEBUG_TRACE=true", "HIDDEN=[MASKED]"]).lacks(&["hunter2"]);
    Runner::shell("debug_trace_disabled = true").passes(job()).lacks(&["+ export"]);
}

#[test]
fn the_shell_executor_uses_a_login_shell_and_a_folder_for_each_slot() {
    let runner = Runner::shell("");
    std::fs::write(runner.path("home/.bash_profile"), "FROM_PROFILE=yes").unwrap();
    std::fs::write(runner.path("home/.bash_logout"), "exit 9").unwrap();
    let job = bare(["echo $FROM_PROFILE $CI_SHARED_ENVIRONMENT [$CI_DISPOSABLE_ENVIRONMENT]", "pwd"]);
    let folder = runner.path("work/builds/firstRunn/0/group/project");
    runner
        .passes(in_image(job, "ignored"))
        .shows(&["yes true []", folder.to_str().unwrap()])
        .says(&["ignores `image`"]);
    runner.run(bare(["true"]).variable("GIT_CLONE_PATH", "$CI_BUILDS_DIR/x")).says(&["[runners.custom_build_dir]"]);
    Runner::shell("shell = 'sh'").passes(bare(["echo \"bash [$BASH_VERSION]\""])).shows(&["bash []"]);
}

#[test]
fn an_image_needs_only_sh_and_after_script_finds_its_files_but_not_its_processes() {
    let runner = Runner::docker("", "");
    let job = FakeJob::new(["command -v bash git || pwd", "echo kept >/elsewhere", "sleep 600 &", "cat README.md"])
        .after_script(["cat /elsewhere", "pidof sleep || echo no sleep"])
        .variable("FLAVOUR", "busybox");
    let job = runner.passes(in_image(job, &BUSYBOX.replace("busybox", "$FLAVOUR")));
    job.shows(&["/builds/group/project", "A sample project.", "kept", "no sleep"]);
}

#[test]
fn the_entrypoint_wraps_each_stage_unless_the_job_replaces_it() {
    let (runner, image) = (Runner::docker("", ""), images::with_entrypoint());
    let job = |entrypoint: &[&str]| {
        let job =
            bare(["echo \"entered [$ENTERED]\""]).after_script(["cat /tmp/entries | wc -l"]).variable("SEEN", "seen");
        job.with(json!({"image": {"name": image, "entrypoint": entrypoint}}))
    };
    let ids = [&[][..], &[""], &["env", "ENTERED=replaced"]].map(|entrypoint| runner.enqueue(job(entrypoint)));
    runner.succeeded(ids[0]).shows(&["entered [seen]", "2"]);
    runner.succeeded(ids[1]).shows(&["entered []"]);
    runner.succeeded(ids[2]).shows(&["entered [replaced]"]);
    runner.run(job(&["/missing"])).failed_as("runner_configuration_error").says(&["/missing"]);
    let strict = Runner::docker("", "disable_entrypoint_overwrite = true");
    strict.passes(job(&[""])).shows(&["entered [seen]"]).says(&["keeps its own"]);
}

#[test]
fn a_non_root_user_can_write_to_the_checkout_by_umask_or_by_ownership() {
    let runner = Runner::docker("", "");
    let script = [
        "echo more >>README.md; touch new \"$CI_BUILDS_DIR/new\"",
        "echo $(id -u) $(stat -c '%u %a' README.md) $(cat $NOTE)",
    ];
    let job = || in_image(FakeJob::new(script).variable_with("NOTE", "note", &["file"]), &images::non_root());
    runner.passes(job()).shows(&["1000 0 666 note"]);
    let owned = job().variable("FF_DISABLE_UMASK_FOR_DOCKER_EXECUTOR", "1").variable("GIT_STRATEGY", "clone");
    runner.passes(owned).shows(&["1000 1000 644 note"]);
}

#[test]
fn a_talkative_background_process_does_not_hold_a_shell_job() {
    let job = Runner::shell("").passes(bare(["(while echo chatter; do sleep 0.01; done) &", "echo last words"]));
    job.shows(&["last words", "Job succeeded"]);
}

//! The .deb and the tarball, made by scripts/package from the programs under test.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
};

use super::{
    in_project,
    machine::{CONFIG, Machine, in_private_network},
};
use crate::{
    harness::{
        FakeJob, PROGRAM, TOKEN, World,
        docker::{self, output_of},
        wait_until,
    },
    host::{Image, with_hosts},
    scene::assert_has,
};

/// Holds revision 1 of the .deb, and the tarball.
pub fn folder() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("packages");
        let _ = fs::remove_dir_all(&folder);
        build(Path::new(PROGRAM).parent().unwrap(), &folder, "1");
        folder
    })
}

pub fn deb() -> PathBuf {
    let mut files = fs::read_dir(folder()).unwrap().map(|entry| entry.unwrap().path());
    files.find(|path| path.extension().is_some_and(|extension| extension == "deb")).unwrap()
}

fn build(programs: &Path, folder: &Path, revision: &str) {
    let mut command = Command::new(in_project("scripts/package"));
    output_of(command.args(["--quick", "--revision", revision, "--binaries"]).arg(programs).arg("--out").arg(folder));
}

/// A pool whose builders are test hosts.
pub fn pool(world: &World) -> String {
    world.pool(&[], &format!("IdleTime = 600\n{}", docker::table_without_loading()))
}

/// Starts a job on a test host, and gives what lets it end.
pub fn begin_on_builder(world: &World) -> (u64, impl FnOnce()) {
    let id = world.begin(FakeJob::new(["echo started", "until [ -e /released ]; do sleep 0.2; done"]));
    // In the background, since a builder that is draining may be gone before this ends.
    let release = "(docker ps --quiet | xargs -I ID docker exec ID touch /released) >/dev/null 2>&1 &";
    (id, move || drop(world.on_host(&world.vm_of(id), release)))
}

#[test]
#[ignore = "slow: boots a machine and two builders"]
fn slow_an_upgrade_keeps_jobs_running_and_a_removal_names_the_builders() {
    with_hosts(Image::PLAIN, |world| {
        // Trailing bytes make other programs of them, as a new release's are.
        fs::create_dir(world.path("next")).unwrap();
        for program in ["spotrunner", "spotrunner-agent"] {
            let mut command = Command::new("sh");
            command.args(["-ec", r#"cp "$0" "$1"; echo next >>"$1""#]).arg(Path::new(PROGRAM).with_file_name(program));
            output_of(command.arg(world.path("next").join(program)));
        }
        build(&world.path("next"), &world.path("next"), "2");
        let machine = Machine::boot_with(world, &[&format!("--bind-ro={}:/next", world.path("next").display())]);
        machine.run("apt-get install --yes /packages/*.deb");
        machine.write(CONFIG, &pool(world));
        machine.run("systemctl enable --now spotrunner");
        let (id, release) = begin_on_builder(world);

        let before = machine.property("spotrunner", "MainPID");
        machine.run("apt-get install --yes /next/*.deb");
        let after = machine.property("spotrunner", "MainPID");
        assert_ne!(before, after);
        machine.run(&format!("cmp /proc/{after}/exe /next/spotrunner"));
        release();
        assert_eq!(world.succeeded(id).lines_equal_to("started"), 1);

        let builder = world.vm_of(world.passes_a_job()).name;
        assert_has(&machine.run("apt-get remove --yes spotrunner"), &["builders still exist", &builder]);
        machine.run("! pgrep --exact spotrunner && ! test -e /usr/bin/spotrunner");

        // What the message advises.
        machine.run("apt-get install --yes /next/*.deb; systemctl start spotrunner; spotrunner drain --wait");
        assert!(world.google.compute.vms().is_empty());
        let purge = machine.run("apt-get purge --yes spotrunner");
        assert!(!purge.contains("builders"), "{purge}");
        assert_eq!(machine.run("find /etc /lib/ /usr /var/lib -name '*spotrunner*'"), "");
        machine.run(&format!("test -s {CONFIG}"));
    });
}

#[test]
#[ignore = "slow: boots a machine"]
fn slow_the_tarball_installs_as_the_manual_says() {
    in_private_network(|world| {
        let machine = Machine::boot(world);
        let manual = fs::read_to_string(in_project("docs/deployment.md")).unwrap();
        let commands = manual.split("```").find(|block| block.contains("--strip-components")).unwrap();
        machine.run(&format!("cd /packages\n{}", commands.trim_start_matches("sh").replace("sudo ", "")));
        machine.write(CONFIG, &pool(world));
        machine.run("systemctl enable --now spotrunner; systemctl reload spotrunner; spotrunner status");
        machine.run("cd /usr/local/share; zgrep -q migrate man/man1/spotrunner.1.gz; grep -q migrate zsh/site-functions/_spotrunner");
    });
}

#[test]
fn the_packaged_programs_run_in_a_root_with_no_libraries() {
    let (world, root) = (World::new(), tempfile::tempdir().unwrap());
    output_of(Command::new("dpkg-deb").arg("--extract").arg(deb()).arg(root.path()));
    let write = |path: &str, text: &str| {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
    };
    // Were this line obeyed, no name would be found.
    write("etc/nsswitch.conf", "hosts: absent\n");
    write("etc/hosts", "127.0.0.1 gitlab.test\n");
    write("etc/gitlab-runner/config.toml", &world.runner("shell").replace("127.0.0.1", "gitlab.test"));
    output_of(
        Command::new("sh").args(["-ec", "mkdir proc dev; cp -a /dev/null /dev/*random dev"]).current_dir(root.path()),
    );
    let in_root = |arguments: &[&str]| {
        let mut command = Command::new("unshare");
        command.args(["--pid", "--fork", "--kill-child", "--mount-proc", "--root"]).arg(root.path()).args(arguments);
        command.env_clear().envs(world.google.environment()).env("PATH", "/usr/bin");
        command
    };
    assert_has(&output_of(&mut in_root(&["spotrunner-agent", "--version"])), &[env!("CARGO_PKG_VERSION")]);
    let _manager = world.spawn(&mut in_root(&["spotrunner", "run"]));
    wait_until("a job request", || world.gitlab.runner(TOKEN).requests > 0);
}

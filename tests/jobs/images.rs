//! Images beyond the harness's two, made from those and this machine's programs.

use std::{fs::File, path::Path, process::Command};

use crate::harness::docker::{self, BUSYBOX, TOOLS, output_of};

/// `base` with `programs` and their libraries added, and with Dockerfile instructions applied.
pub fn derive(name: &str, base: &str, programs: &[&str], instructions: &[&str]) -> String {
    let base = docker::archive(base);
    let recipe = crc32fast::hash(format!("{base:?} {programs:?} {instructions:?}").as_bytes());
    let image = format!("spotrunner-test/{name}:{recipe:08x}");
    let lock = File::create(Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}.lock"))).unwrap();
    lock.lock().unwrap();
    if docker::docker(&["images", "--quiet", &image]).is_empty() {
        let folder = tempfile::tempdir().unwrap();
        let archive = folder.path().join("image.tar");
        let add = r#"mkdir root; tar -xf "$1" -C root; shift; for name; do program=$(command -v "$name")
            cp --parents --dereference "$program" $(ldd "$program" | grep -o '/[^ ]*') root; done
            tar -cf image.tar -C root ."#;
        output_of(Command::new("sh").args(["-ec", add, "sh"]).arg(base).args(programs).current_dir(&folder));
        let changes: Vec<_> = instructions.iter().map(|instruction| format!("--change={instruction}")).collect();
        let changes = changes.iter().map(String::as_str);
        docker::docker(
            &["import"].into_iter().chain(changes).chain([archive.to_str().unwrap(), &image]).collect::<Vec<_>>(),
        );
    }
    image
}

pub fn non_root() -> String {
    derive("non-root", BUSYBOX, &[], &["USER user"])
}

/// Its entrypoint counts its runs in `/tmp/entries`, and notes what it saw of the variable `SEEN`.
pub fn with_entrypoint() -> String {
    let entrypoint = r#"ENTRYPOINT ["sh", "-c", "echo x >>/tmp/entries; ENTERED=$SEEN exec \"$@\"", "sh"]"#;
    derive("entrypoint", BUSYBOX, &[], &[entrypoint])
}

pub fn with_lfs() -> String {
    derive("lfs", TOOLS, &["git-lfs"], &[])
}

pub fn redis() -> String {
    let command = r#"CMD ["redis-server", "--protected-mode", "no", "--save", ""]"#;
    derive("redis", BUSYBOX, &["redis-server", "redis-cli"], &["EXPOSE 6379 5", command])
}

/// Serves its own environment as `/env` on port 80, once the file that `$AWAIT` names exists.
pub fn web() -> String {
    let serve = r#"CMD ["sh", "-c", "echo waiting; env >/tmp/env; until [ -e ${AWAIT:-/} ]; do sleep 0.1; done; exec httpd -f -h /tmp"]"#;
    derive("web", BUSYBOX, &[], &["EXPOSE 80", serve])
}

//! Links both programs statically: the agent so that it runs on any builder image and in any container,
//! and the manager so that one package serves distributions with an older glibc.
//!
//! A package cannot ask for `crt-static`, so the linker is shown scripts that carry the shared
//! libraries' names and point at the static archives. `name_service` deals with what that costs.

use std::{env, fs, io, path::PathBuf};

const SCRIPTS: [(&str, &str); 7] = [
    ("libc.so", "GROUP(-l:libc.a -l:libgcc_eh.a -l:libgcc.a)"),
    ("libgcc_s.so", "GROUP(-l:libgcc_eh.a -l:libgcc.a)"),
    ("libm.so", "INPUT(-l:libm.a)"),
    ("libutil.so", "/* part of libc since glibc 2.34 */"),
    ("librt.so", "/* part of libc since glibc 2.34 */"),
    ("libpthread.so", "/* part of libc since glibc 2.34 */"),
    ("libdl.so", "/* part of libc since glibc 2.34 */"),
];

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    // scripts/test sets this, and the tests that need conda-forge's programs then show as ignored.
    println!("cargo::rerun-if-env-changed=SPOTRUNNER_WITHOUT_MICROMAMBA");
    println!("cargo::rustc-check-cfg=cfg(without_micromamba)");
    if env::var_os("SPOTRUNNER_WITHOUT_MICROMAMBA").is_some() {
        println!("cargo::rustc-cfg=without_micromamba");
    }
    if env::var("CARGO_CFG_TARGET_ENV").as_deref() != Ok("gnu") {
        return Ok(());
    }
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("static");
    fs::create_dir_all(&folder)?;
    for (name, script) in SCRIPTS {
        fs::write(folder.join(name), script)?;
    }
    println!("cargo::rustc-link-arg-bins=-L{}", folder.display());
    println!("cargo::rustc-link-arg-bins=-static-pie");
    Ok(())
}

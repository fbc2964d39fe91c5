//! Links `spotrunner-agent` statically, so that it runs on any builder image and in any container.
//!
//! A package cannot ask for `crt-static`, so the linker is shown scripts that carry the shared
//! libraries' names and point at the static archives. The other binary is unaffected.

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
    if env::var("CARGO_CFG_TARGET_ENV").as_deref() != Ok("gnu") {
        return Ok(());
    }
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("static");
    fs::create_dir_all(&folder)?;
    for (name, script) in SCRIPTS {
        fs::write(folder.join(name), script)?;
    }
    println!("cargo::rustc-link-arg-bin=spotrunner-agent=-L{}", folder.display());
    println!("cargo::rustc-link-arg-bin=spotrunner-agent=-static-pie");
    Ok(())
}

//! Caches and artifacts, unpacked into a project that has links in and out.
//!
//! Random bytes seldom pass a checksum, so an input that begins `zip` or `tar` describes the archive instead.
//! Each further line is an entry, `TYPE NAME CONTENT` with tar's type letters, or damage, `! OFFSET BYTE`.

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    io::{Cursor, Write},
    os::unix::{
        ffi::OsStringExt,
        fs::{MetadataExt, PermissionsExt, symlink},
    },
    path::{Path, PathBuf},
};

use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use spotrunner_agent::task::archive::unpack;
use tar::{EntryType, Header};
use zip::{CompressionMethod, ZipWriter, write::SimpleFileOptions};

const NOBODY: u32 = 65534;

type Snapshot = BTreeMap<PathBuf, (u32, Vec<u8>)>;

pub fn check(input: &[u8]) {
    // Root's rights over files end here for this thread and those it starts, so an escape could do no harm.
    let (user, group) = (setfsuid(Uid::from_raw(NOBODY)), setfsgid(Gid::from_raw(NOBODY)));
    check_unprivileged(input);
    setfsuid(user);
    setfsgid(group);
}

fn check_unprivileged(input: &[u8]) {
    let folder = tempfile::tempdir().unwrap();
    let [archive, outside, project] = ["archive", "outside", "project"].map(|name| folder.path().join(name));
    [&outside, &project.join("d")].iter().for_each(|path| fs::create_dir_all(path).unwrap());
    [outside.join("f"), project.join("f")].iter().for_each(|path| fs::write(path, "old").unwrap());
    for (name, target) in [("in", "d"), ("out", "../outside"), ("outfile", "../outside/f")] {
        symlink(target, project.join(name)).unwrap();
    }
    let text = String::from_utf8_lossy(input).replace(" /", &format!(" {}/", outside.display()));
    let lines = text.lines().skip(1).map(|line| {
        let mut words = line.splitn(3, ' ');
        [(); 3].map(|()| words.next().unwrap_or_default())
    });
    let bytes = match input.first_chunk() {
        Some(b"zip") => zip(lines),
        Some(b"tar") => tar(lines),
        _ => input.into(),
    };
    fs::write(&archive, bytes).unwrap();

    let before = snapshot(folder.path());
    let result = unpack(&archive, &project);
    let after = snapshot(folder.path());
    let kept = |all: Snapshot| all.into_iter().filter(|(path, _)| result.is_err() || !path.starts_with(&project));
    let is_leftover = |path: &PathBuf| path.to_string_lossy().contains(".unpacking-") && !text.contains("unpacking");
    assert!(!after.keys().any(is_leftover), "{after:?}");
    assert_eq!(Snapshot::from_iter(kept(before)), Snapshot::from_iter(kept(after)), "after {result:?}");
}

/// Also opens each folder to its owner, so that it can be removed.
fn snapshot(folder: &Path) -> Snapshot {
    let (mut all, mut pending) = (Snapshot::new(), vec![folder.to_owned()]);
    while let Some(path) = pending.pop() {
        let Ok(metadata) = path.symlink_metadata() else { continue };
        if metadata.is_dir() {
            fs::set_permissions(&path, Permissions::from_mode(metadata.mode() | 0o700)).unwrap();
            pending.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        }
        let content = match fs::read_link(&path) {
            Ok(target) => target.into_os_string().into_vec(),
            Err(_) if metadata.len() < 100 => fs::read(&path).unwrap_or_default(),
            Err(_) => metadata.len().to_be_bytes().into(),
        };
        all.insert(path, (metadata.mode(), if metadata.is_dir() { Vec::new() } else { content }));
    }
    all
}

fn zip<'a>(lines: impl Iterator<Item = [&'a str; 3]>) -> Vec<u8> {
    let (mut writer, mut damage) = (ZipWriter::new(Cursor::new(Vec::new())), Vec::new());
    let with = |method| SimpleFileOptions::DEFAULT.compression_method(method);
    let stored = with(CompressionMethod::Stored);
    for [kind, name, content] in lines {
        let options = if kind == "z" { with(CompressionMethod::Deflated) } else { stored };
        // The writer refuses some entries, such as a repeated name.
        match kind {
            "!" => damage.push([name, content]),
            "2" => _ = writer.add_symlink(name, content, stored),
            "5" => _ = writer.add_directory(name, stored.unix_permissions(content.parse().unwrap_or(0o755))),
            _ => _ = writer.start_file(name, options).map(|()| writer.write_all(content.as_bytes())),
        }
    }
    let mut bytes = writer.finish().map(Cursor::into_inner).unwrap_or_default();
    damage.into_iter().for_each(|[offset, byte]| spoil(&mut bytes, offset, byte));
    bytes
}

/// Damage is to the header before it, under a right checksum.
fn tar<'a>(lines: impl Iterator<Item = [&'a str; 3]>) -> Vec<u8> {
    let mut entries: Vec<(Header, &str)> = Vec::new();
    let fill = |field: &mut [u8; 100], text: &str| field.iter_mut().zip(text.bytes()).for_each(|(to, from)| *to = from);
    for [kind, name, content] in lines {
        if let ("!", Some((header, _))) = (kind, entries.last_mut()) {
            spoil(header.as_mut_bytes(), name, content);
            continue;
        }
        let (mut header, kind) = (Header::new_gnu(), EntryType::new(kind.bytes().next().unwrap_or(0)));
        let body = if kind.is_symlink() || kind.is_hard_link() || kind.is_dir() { "" } else { content };
        fill(&mut header.as_old_mut().name, name);
        fill(&mut header.as_old_mut().linkname, content);
        header.set_entry_type(kind);
        header.set_mode(content.parse().unwrap_or(0o755));
        header.set_size(body.len() as u64);
        entries.push((header, body));
    }
    let mut builder = tar::Builder::new(Vec::new());
    for (mut header, body) in entries {
        header.set_cksum();
        builder.append(&header, body.as_bytes()).unwrap();
    }
    zstd::bulk::compress(&builder.into_inner().unwrap(), 1).unwrap()
}

fn spoil(bytes: &mut [u8], offset: &str, byte: &str) {
    if let (Ok(offset), Ok(byte)) = (offset.parse::<usize>(), byte.parse())
        && let Some(at) = offset.checked_rem(bytes.len())
    {
        bytes[at] = byte;
    }
}

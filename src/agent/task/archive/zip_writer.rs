//! Writes zip archives, compressing small files on all cores.

use std::{
    fs::{self, Metadata},
    io::{self, Seek, Write},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::Context;
use chrono::{Datelike, Timelike};
use zip::{
    CompressionMethod, DateTime, PreparedZipFile, System, ZipWriter,
    write::{FullFileOptions, ZipFileBuilder},
};

use super::{Format, Level, in_parallel, open};
use crate::agent::task::selection::Files;

/// Info-ZIP's field for an entry's user and group.
pub const OWNER_FIELD: u16 = 0x7875;
/// A larger file is streamed, and so is never in memory.
const LARGEST_PREPARED: u64 = 16 * 1024 * 1024;
const BATCH_BYTES: u64 = 64 * 1024 * 1024;
/// Leaves room for a file that grows when compressed.
const NEEDS_ZIP64: u64 = 0xf000_0000;

type Entry<'a> = (&'a PathBuf, &'a Metadata);

pub fn pack(
    project: &Path,
    files: &Files,
    format: Format,
    level: Level,
    output: impl Write + Seek,
) -> anyhow::Result<()> {
    let (mut zip, entries) = (ZipWriter::new(output), files.iter().collect::<Vec<Entry>>());
    let mut bytes = 0;
    let batches = entries.split_inclusive(|(_, metadata)| {
        bytes = bytes % BATCH_BYTES + metadata.len().min(LARGEST_PREPARED);
        bytes >= BATCH_BYTES
    });
    for batch in batches {
        let prepared = in_parallel(batch, || (), |(), entry| prepare(project, *entry, format, level))?;
        for ((path, metadata), prepared) in batch.iter().zip(prepared) {
            if let Some(prepared) = prepared {
                zip.add_prepared_file(prepared)?;
                continue;
            }
            let name = [path.as_os_str().as_bytes(), if metadata.is_dir() { b"/" } else { b"" }].concat();
            zip.start_file_with_options(options(metadata, format, level)?.name(&name))?;
            if metadata.is_symlink() {
                zip.write_all(fs::read_link(project.join(path))?.as_os_str().as_bytes())?;
            } else if metadata.is_file() {
                io::copy(&mut open(project, path)?, &mut zip).with_context(|| path.display().to_string())?;
            }
        }
    }
    zip.finish()?;
    Ok(())
}

fn prepare(
    project: &Path,
    (path, metadata): Entry,
    format: Format,
    level: Level,
) -> anyhow::Result<Option<PreparedZipFile>> {
    let name = path.to_str().filter(|_| metadata.is_file() && metadata.len() <= LARGEST_PREPARED);
    let Some(name) = name else { return Ok(None) };
    let mut builder = ZipFileBuilder::new(name, options(metadata, format, level)?)?;
    builder.write_all(&fs::read(project.join(path)).with_context(|| format!("reading {name}"))?)?;
    Ok(Some(builder.finish()?))
}

fn options<'a>(metadata: &Metadata, format: Format, level: Level) -> anyhow::Result<FullFileOptions<'a, 'a>> {
    let (method, level) = match format {
        _ if !metadata.is_file() || metadata.len() == 0 || level.deflate == 0 => (CompressionMethod::Stored, None),
        Format::ZipZstd => (CompressionMethod::Zstd, Some(level.zstd.into())),
        _ => (CompressionMethod::Deflated, Some(level.deflate.into())),
    };
    let seconds = metadata.mtime().clamp(0, u32::MAX.into());
    let time = chrono::DateTime::from_timestamp(seconds, 0).unwrap_or_default();
    let [month, day, hour, minute, second] =
        [time.month(), time.day(), time.hour(), time.minute(), time.second()].map(|part| part as u8);
    let dos_time = DateTime::from_date_and_time(time.year() as u16, month, day, hour, minute, second);
    let mut options = FullFileOptions::default()
        .compression_method(method)
        .compression_level(level)
        .system(System::Unix)
        .external_attributes(metadata.mode() << 16)
        .large_file(metadata.len() >= NEEDS_ZIP64)
        .last_modified_time(dos_time.unwrap_or_default())
        .with_extended_timestamp(Some(seconds as u32), None, None)?;
    let owner = [&[1, 4][..], &metadata.uid().to_le_bytes(), &[4], &metadata.gid().to_le_bytes()].concat();
    options.add_extra_field(OWNER_FIELD, owner, false)?;
    Ok(options)
}

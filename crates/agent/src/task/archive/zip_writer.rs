//! Writes zip archives on all cores.
//!
//! A file is compressed in pieces that can stand end to end: deflate blocks that stop on a byte, or
//! Zstandard frames. They are written past the library's own compressor, which sees no input and so
//! adds only the stream's end.

use std::{
    fs::{self, Metadata},
    io::{Read, Seek, SeekFrom, Write},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::Path,
};

use anyhow::{Context, ensure};
use chrono::{Datelike, Timelike};
use crc32fast::Hasher;
use flate2::{Compress, Compression, FlushCompress};
use zip::{CompressionMethod, DateTime, System, ZipWriter, write::FullFileOptions};

use super::{Format, Level, SHARE_BYTES, cores, open, shares};
use crate::task::selection::Files;

/// Info-ZIP's field for an entry's user and group.
pub const OWNER_FIELD: u16 = 0x7875;
/// Leaves room for a file that grows when compressed.
const NEEDS_ZIP64: u64 = 0xf000_0000;

struct Piece<'a> {
    path: &'a Path,
    metadata: &'a Metadata,
    offset: u64,
    method: CompressionMethod,
}

struct Packed {
    bytes: Vec<u8>,
    /// These two are of the content.
    length: u64,
    checksum: Hasher,
}

struct Compressors {
    deflate: Compress,
    zstd: zstd::bulk::Compressor<'static>,
}

pub fn pack(
    project: &Path,
    files: &Files,
    format: Format,
    level: Level,
    output: impl Write + Seek,
) -> anyhow::Result<()> {
    let mut pieces = Vec::new();
    for (path, metadata) in files {
        let length = if metadata.is_file() { metadata.len() } else { 0 };
        let method = match format {
            _ if length == 0 || level.deflate == 0 => CompressionMethod::Stored,
            Format::ZipZstd => CompressionMethod::Zstd,
            _ => CompressionMethod::Deflated,
        };
        let offsets = (0..length.max(1)).step_by(SHARE_BYTES as usize);
        pieces.extend(offsets.map(|offset| Piece { path, metadata, offset, method }));
    }
    let compressors = || {
        let deflate = Compress::new(Compression::new(level.deflate), false);
        Ok(Compressors { deflate, zstd: zstd::bulk::Compressor::new(level.zstd)? })
    };
    let compress = |compressors: &mut Compressors, share: &&[Piece]| {
        share.iter().map(|piece| compressors.pack(piece.method, piece.read(project)?)).collect()
    };
    let (mut zip, mut length, mut checksum) = (ZipWriter::new(output), 0, Hasher::new());
    cores::map_in_order(&shares(&pieces, Piece::length), compressors, compress, |share, packed: Vec<Packed>| {
        for (piece, packed) in share.iter().zip(packed) {
            if piece.offset == 0 {
                let slash = if piece.metadata.is_dir() { &b"/"[..] } else { b"" };
                let name = [piece.path.as_os_str().as_bytes(), slash].concat();
                zip.start_file_with_options(options(piece.metadata, piece.method)?.name(&name))?;
                (length, checksum) = (0, Hasher::new());
            }
            length += packed.length;
            checksum.combine(&packed.checksum);
            // SAFETY: an entry is open, its content is only added to, and these are its true figures.
            unsafe {
                zip.get_mut().context("the archive is closed")?.write_all(&packed.bytes)?;
                zip.set_file_metadata(length, checksum.clone().finalize())?;
            }
        }
        Ok(())
    })?;
    zip.finish()?;
    Ok(())
}

impl Piece<'_> {
    fn length(&self) -> u64 {
        (self.metadata.len() - self.offset).min(SHARE_BYTES)
    }

    fn read(&self, project: &Path) -> anyhow::Result<Vec<u8>> {
        if self.metadata.is_symlink() {
            return Ok(fs::read_link(project.join(self.path))?.as_os_str().as_bytes().into());
        }
        let mut content = Vec::new();
        if self.metadata.is_file() {
            let mut file = open(project, self.path)?;
            if self.metadata.len() > SHARE_BYTES {
                let is_same = file.metadata()?.ino() == self.metadata.ino();
                ensure!(is_same, "{} was replaced while it was being archived", self.path.display());
                file.seek(SeekFrom::Start(self.offset))?;
            }
            content.reserve_exact(self.length() as usize);
            // The last piece takes in what a service has added since the file was listed.
            let is_last = self.offset + self.length() == self.metadata.len();
            let read = file.take(if is_last { 2 * SHARE_BYTES } else { SHARE_BYTES }).read_to_end(&mut content);
            read.with_context(|| format!("reading {}", self.path.display()))?;
        }
        Ok(content)
    }
}

impl Compressors {
    fn pack(&mut self, method: CompressionMethod, content: Vec<u8>) -> anyhow::Result<Packed> {
        let (length, mut checksum) = (content.len() as u64, Hasher::new());
        checksum.update(&content);
        let bytes = match method {
            CompressionMethod::Deflated => {
                // The fastest level spends nine bits on a byte of noise.
                let mut bytes = Vec::with_capacity(content.len() + content.len() / 4 + 64);
                self.deflate.reset();
                self.deflate.compress_vec(&content, &mut bytes, FlushCompress::Sync)?;
                ensure!(bytes.len() < bytes.capacity(), "a piece grew more than deflate allows");
                bytes
            }
            CompressionMethod::Zstd => self.zstd.compress(&content)?,
            _ => content,
        };
        Ok(Packed { bytes, length, checksum })
    }
}

fn options<'a>(metadata: &Metadata, method: CompressionMethod) -> anyhow::Result<FullFileOptions<'a, 'a>> {
    let seconds = metadata.mtime().clamp(0, u32::MAX.into());
    let time = chrono::DateTime::from_timestamp(seconds, 0).unwrap_or_default();
    let [month, day, hour, minute, second] =
        [time.month(), time.day(), time.hour(), time.minute(), time.second()].map(|part| part as u8);
    let dos_time = DateTime::from_date_and_time(time.year() as u16, month, day, hour, minute, second);
    let mut options = FullFileOptions::default()
        .compression_method(method)
        .system(System::Unix)
        .external_attributes(metadata.mode() << 16)
        .large_file(metadata.len() >= NEEDS_ZIP64)
        .last_modified_time(dos_time.unwrap_or_default())
        .with_extended_timestamp(Some(seconds as u32), None, None)?;
    let owner = [&[1, 4][..], &metadata.uid().to_le_bytes(), &[4], &metadata.gid().to_le_bytes()].concat();
    options.add_extra_field(OWNER_FIELD, owner, false)?;
    Ok(options)
}

//! `tarzstd`: a tar archive in a Zstandard stream.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::Path,
};

use anyhow::{Context, ensure};
use tar::{Archive, Builder, EntryType, Header};

use super::{
    Level,
    destination::{Attributes, Destination, write_file},
    open,
};
use crate::agent::task::selection::Files;

pub fn pack(project: &Path, files: &Files, level: Level, output: impl Write) -> anyhow::Result<()> {
    let mut encoder = zstd::Encoder::new(output, level.zstd)?;
    encoder.include_checksum(true)?;
    let mut builder = Builder::new(encoder);
    for (path, metadata) in files {
        let mut header = Header::new_gnu();
        header.set_metadata(metadata);
        if metadata.is_dir() {
            builder.append_data(&mut header, path.join(""), io::empty())?;
        } else if metadata.is_symlink() {
            let target = fs::read_link(project.join(path))?;
            // `append_link` tidies a short target, which must stay as it is.
            match header.set_link_name_literal(target.as_os_str().as_encoded_bytes()) {
                Ok(()) => builder.append_data(&mut header, path, io::empty())?,
                Err(_) => builder.append_link(&mut header, path, target)?,
            }
        } else {
            let mut content = open(project, path)?.take(metadata.len());
            builder.append_data(&mut header, path, &mut content)?;
            ensure!(content.limit() == 0, "{} shrank while it was being archived", path.display());
        }
    }
    builder.into_inner()?.finish()?;
    Ok(())
}

pub fn unpack(file: File, destination: &mut Destination) -> anyhow::Result<()> {
    let mut archive = Archive::new(zstd::Decoder::new(file)?);
    for entry in archive.entries()? {
        let mut entry = entry.context("the archive is damaged")?;
        let (name, header) = (entry.path()?.into_owned(), entry.header());
        let owner = header.uid().ok().zip(header.gid().ok()).map(|(uid, gid)| (uid as u32, gid as u32));
        let attributes = Attributes { mode: header.mode()?, modified: header.mtime().ok(), owner };
        match header.entry_type() {
            EntryType::Directory => destination.add_folder(&name, attributes)?,
            EntryType::Symlink => {
                destination.add_link(&name, entry.link_name()?.unwrap_or_default().into(), attributes)?
            }
            EntryType::Regular => {
                let length = write_file(&destination.add_file(&name)?, &mut entry, attributes)?;
                ensure!(length == entry.size(), "the archive ends inside {}", name.display());
            }
            _ => {}
        }
    }
    // The checksum comes after tar's own end.
    io::copy(&mut archive.into_inner(), &mut io::sink()).context("the archive is damaged")?;
    Ok(())
}

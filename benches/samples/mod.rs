//! Seeded inputs that are like a build's own.

// Each benchmark uses its own part.
#![allow(dead_code)]

use std::{fs, io, path::Path};

use fastrand::Rng;

const WORDS: usize = 4000;
/// Well beyond the windows of Deflate and zstd, so that files cut from it seldom repeat each other.
const STOCK_BYTES: usize = 16 * 1024 * 1024;
const FILES_A_FOLDER: usize = 20;
const ONE_BINARY_IN: usize = 10;
/// Sizes are spread evenly on a log scale between these, which makes their mean 10 kB.
const SMALLEST_FILE: f64 = 100.0;
const LARGEST_FILE: f64 = 64_800.0;

/// Lines of words, of which a few are frequent.
pub fn text(bytes: usize) -> Vec<u8> {
    let mut random = Rng::with_seed(1);
    let words: Vec<Vec<u8>> =
        (0..WORDS).map(|_| (0..random.usize(2..14)).map(|_| random.lowercase() as u8).collect()).collect();
    let mut text = Vec::with_capacity(bytes);
    while text.len() < bytes {
        text.extend_from_slice(&words[(WORDS as f64).powf(random.f64()) as usize - 1]);
        text.push(b"     .,/=\n"[random.usize(..10)]);
    }
    text.truncate(bytes);
    text
}

pub fn noise(bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    Rng::with_seed(2).fill(&mut noise);
    noise
}

/// Like a folder of dependencies: mostly small text files, and some that do not compress. Gives their total size.
pub fn write_tree(root: &Path, files: usize) -> io::Result<usize> {
    let (text, noise, mut random, mut total) = (text(STOCK_BYTES), noise(STOCK_BYTES), Rng::with_seed(3), 0);
    for number in 0..files {
        let folder = number / FILES_A_FOLDER;
        let folder = root.join(format!("package-{}/module-{folder}", folder / FILES_A_FOLDER));
        let size = (SMALLEST_FILE * (LARGEST_FILE / SMALLEST_FILE).powf(random.f64())) as usize;
        let stock = if number.is_multiple_of(ONE_BINARY_IN) { &noise } else { &text };
        fs::create_dir_all(&folder)?;
        fs::write(folder.join(format!("file-{number}")), &stock[random.usize(..STOCK_BYTES - size)..][..size])?;
        total += size;
    }
    Ok(total)
}

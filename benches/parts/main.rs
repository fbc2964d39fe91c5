//! The masker and the archiver, which see every byte of a log or a cache.

mod archiver;
mod masker;
#[path = "../samples/mod.rs"]
mod samples;

use std::{hint::black_box, time::Duration};

use archiver::Format;
use criterion::{BatchSize, Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use masker::Masker;
use tempfile::{NamedTempFile, TempDir, tempdir_in};

const LOG_BYTES: usize = 1024 * 1024;
const BYTES_BETWEEN_SECRETS: usize = 16 * 1024;
const FILES: usize = 1000;
/// On a disk, the file system would be measured more than the archiver.
const MEMORY: &str = "/dev/shm";

fn masker(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("masker");
    group.throughput(Throughput::BytesDecimal(LOG_BYTES as u64));
    for (count, write_bytes) in [(2, 8192), (50, 8192), (50, 80)] {
        let secrets: Vec<_> = samples::noise(16 * count).chunks(16).map(hex::encode).collect();
        let mut log = samples::text(LOG_BYTES);
        for (stretch, secret) in log.chunks_mut(BYTES_BETWEEN_SECRETS).zip(secrets.iter().cycle()) {
            stretch[..secret.len()].copy_from_slice(secret.as_bytes());
        }
        let mut masker = Masker::new(&secrets);
        assert!(masker.mask(&log).starts_with(b"[MASKED]"));
        group.bench_function(format!("{count} secrets, writes of {write_bytes} bytes"), |bencher| {
            bencher.iter(|| log.chunks(write_bytes).for_each(|write| drop(black_box(masker.mask(write)))));
        });
    }
}

fn archiver(criterion: &mut Criterion) {
    let project = tempdir_in(MEMORY).unwrap();
    let bytes = samples::write_tree(project.path(), FILES).unwrap();
    let mut group = criterion.benchmark_group("archiver");
    group.throughput(Throughput::BytesDecimal(bytes as u64)).sample_size(10).sampling_mode(SamplingMode::Flat);
    for (name, format) in [("zip", Format::Zip), ("tarzstd", Format::TarZstd)] {
        let pack = || {
            let archive = NamedTempFile::new_in(MEMORY).unwrap();
            archiver::pack(project.path(), format, archive.as_file()).unwrap();
            archive
        };
        group.bench_function(format!("pack {name}"), |bencher| bencher.iter(pack));
        let archive = pack();
        group.bench_function(format!("unpack {name}"), |bencher| {
            let unpack = |folder: &mut TempDir| archiver::unpack(archive.path(), folder.path()).unwrap();
            bencher.iter_batched_ref(|| tempdir_in(MEMORY).unwrap(), unpack, BatchSize::PerIteration);
        });
    }
}

criterion_group! {
    name = parts;
    config = Criterion::default().warm_up_time(Duration::from_millis(500)).measurement_time(Duration::from_secs(2)).sample_size(20);
    targets = masker, archiver
}
criterion_main!(parts);

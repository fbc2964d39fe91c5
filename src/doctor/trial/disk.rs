//! The speed of the disk that holds a job's checkout.

use super::job::{Job, Jobs};
use crate::doctor::report::Finding;

/// Well above a small `pd-standard` disk's rating, and well below the least that a balanced one has.
const LEAST_MEBIBYTES: f64 = 30.0;
const LEAST_WRITES: f64 = 50.0;

impl Jobs<'_> {
    pub(super) async fn try_disk(&mut self) -> Finding {
        let ran = self.run(Job { script: vec!["say disk trial disk".into()], ..Default::default() }).await;
        match ran.numbers("disk") {
            Ok((mebibytes, writes)) => ran.timed(judge(mebibytes, writes)),
            Err(cause) => ran
                .with_log(Finding::failed("disk", format!("a job cannot write 256 MiB to its folder: {cause}")))
                .fix("Raise google-disk-size or the template's disk size, or check the volume that holds builds_dir"),
        }
    }
}

fn judge(mebibytes: f64, writes: f64) -> Finding {
    let detail = format!("it takes {mebibytes} MiB, or {writes} small durable writes, a second");
    if mebibytes >= LEAST_MEBIBYTES && writes >= LEAST_WRITES {
        return Finding::ok("disk", detail);
    }
    Finding::warning("disk", format!("{detail}, which slows pulls, checkouts and caches"))
        .fix("Use pd-balanced or better. Its speed grows with its size, and with the machine's vCPUs")
}

#[cfg(test)]
mod tests {
    use super::judge;
    use crate::doctor::report::Status;

    #[test]
    fn a_disk_is_slow_by_either_measure() {
        let statuses = [(148.0, 400.0), (4.0, 400.0), (148.0, 45.0)].map(|(size, writes)| judge(size, writes).status);
        assert_eq!(statuses, [Status::Ok, Status::Warning, Status::Warning]);
    }
}

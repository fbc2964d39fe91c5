//! The boot disk that a builder gets in a placement.

use spotrunner_pool::Placement;

use crate::{Shape, boot_disk_type};

pub const DEFAULT_DISK_GB: u32 = 30;
/// With `pd-standard`, docker-machine's default.
const MODEST_DISK_GB: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Disk<'a> {
    /// `None` leaves the choice to Compute Engine.
    pub kind: Option<&'a str>,
    pub size_gb: u32,
    pub iops: Option<u32>,
    pub throughput: Option<u32>,
}

impl Disk<'_> {
    /// The regional quota that its size counts against.
    pub fn quota(&self) -> &'static str {
        match self.kind {
            Some("pd-standard") => "DISKS_TOTAL_GB",
            Some(kind) if kind.starts_with("pd-") => "SSD_TOTAL_GB",
            _ => "HDB_TOTAL_GB",
        }
    }
}

impl Shape {
    /// As it was asked for.
    pub fn wanted_disk<'a>(&'a self, Placement { variant, .. }: &'a Placement) -> Disk<'a> {
        Disk {
            kind: variant.disk_type.as_deref().or(self.disk_type.as_deref()),
            size_gb: self.disk_size_gb.unwrap_or(DEFAULT_DISK_GB),
            iops: variant.disk_iops.or(self.disk_iops),
            throughput: variant.disk_throughput.or(self.disk_throughput),
        }
    }

    /// Without what Compute Engine would refuse there.
    pub fn disk<'a>(&'a self, placement: &'a Placement) -> Disk<'a> {
        let wanted = self.wanted_disk(placement);
        let kind = boot_disk_type(&placement.machine_type, wanted.kind);
        let is_hyperdisk = kind.is_some_and(|name| name.starts_with("hyperdisk-"));
        Disk {
            kind,
            iops: wanted.iops.filter(|_| is_hyperdisk || kind == Some("pd-extreme")),
            throughput: wanted.throughput.filter(|_| is_hyperdisk),
            ..wanted
        }
    }

    /// The least that the config allows, for when a quota refuses [`Self::disk`]. `None` if that is the same.
    pub fn modest_disk<'a>(&'a self, placement: &'a Placement) -> Option<Disk<'a>> {
        let (usual, named) = (self.disk(placement), self.wanted_disk(placement).kind);
        let kind = usual.kind.and_then(|_| boot_disk_type(&placement.machine_type, named.or(Some("pd-standard"))));
        let modest = Disk { kind, size_gb: self.disk_size_gb.unwrap_or(MODEST_DISK_GB), ..usual };
        (!self.has_template() && modest != usual).then_some(modest)
    }
}

//! The cloud as the manager sees it. Google's words are interpreted once, in `gce`.

mod bake;
mod bucket;
mod disk;
mod gce;
mod group;
mod host_keys;
pub mod inquiry;
mod paced;
pub mod permissions;
mod price_list;
mod series;
mod shape;
mod signing;
mod survey;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
pub use bake::{Bake, BakeOrder, BakeState};
pub use bucket::{Bucket, S3, S3Server, Service, SigningKey};
use chrono::{DateTime, Utc};
pub use disk::{DEFAULT_DISK_GB, Disk};
pub use gce::{Gce, Labelled, concerns_the_image};
pub use group::{Group, GroupSurvey};
pub use host_keys::HostKeys;
pub use paced::{OwnTime, Paced, Urgency};
pub use price_list::PriceList;
pub use series::{accepts_platform, architecture, boot_disk_type, can_migrate, includes_gpus, must_migrate};
pub use shape::{Accelerator, Interface, Location, Selection, Shape, Throttle, project_in, region_in, region_of};
pub use signing::{CacheOwner, CacheSigner, Probe, SignBlobError, SigningObstacle};
use spotrunner_pool::Placement;
pub use survey::{Survey, Template};
use uuid::Uuid;

/// Each method is one try. A change is begun, and then its operation is followed with `outcome`.
#[async_trait]
pub trait Cloud: Send + Sync {
    /// Safe to repeat. `None` means that the VM exists already.
    async fn create(&self, order: &Order) -> Result<Option<Operation>, CloudError>;
    /// `None` means that the VM does not exist.
    async fn delete(&self, vm: &VmName) -> Result<Option<Operation>, CloudError>;
    async fn stop(&self, vm: &VmName) -> Result<(), CloudError>;
    /// Waits a while for the operation. An `Err` says nothing about it.
    async fn outcome(&self, operation: &Operation) -> Result<OperationState, CloudError>;
    async fn get(&self, vm: &VmName) -> Result<Option<Vm>, CloudError>;
    /// The VMs that carry this manager's label. May be stale.
    async fn list(&self, project: &str, manager_id: &str) -> Result<Vec<Vm>, CloudError>;
    /// The host keys in its guest attributes, in OpenSSH's form. [`HostKeys`] has the console's too.
    async fn published_keys(&self, vm: &VmName) -> Result<Vec<String>, CloudError>;
    /// Uses one of the ten reads of its guest attributes that a VM is allowed in a minute.
    async fn agent_mark(&self, vm: &VmName) -> Result<AgentMark, CloudError>;
    /// From this byte on. A negative `start` counts from the end.
    async fn console(&self, vm: &VmName, start: i64) -> Result<Console, CloudError>;
    async fn preempted_at(&self, vm: &VmName, instance_id: u64) -> Result<Option<DateTime<Utc>>, CloudError>;
    /// Fails with `Rejected` if no VM can be made in this shape.
    async fn survey(&self, shape: &Shape) -> Result<Survey, CloudError>;
    /// Any manager's that were made by this recipe, newest first.
    async fn bakes(&self, project: &str, recipe: &str) -> Result<Vec<Bake>, CloudError>;
    /// Calls about the shape's project are made with its `key_file` from now on.
    fn use_credentials_of(&self, _: &Shape) {}

    /// The same for a project that no shape has named.
    fn fall_back_on_key(&self, _project: &str, _key_file: &std::path::Path) {}
    /// The next call looks for credentials anew.
    fn forget_credentials(&self) {}
}

pub struct Console {
    pub text: String,
    /// The `start` of what follows.
    pub next: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct VmName {
    pub project: String,
    pub zone: String,
    pub name: String,
}

#[derive(Clone, Debug)]
pub struct Order {
    pub vm: VmName,
    pub request_id: Uuid,
    pub placement: Placement,
    pub shape: Shape,
    pub survey: Arc<Survey>,
    /// Asks for [`Shape::modest_disk`].
    pub has_modest_disk: bool,
    pub life: Duration,
    pub manager_id: String,
    pub pool: String,
    pub public_key: String,
}

#[derive(Clone, Debug)]
pub struct Operation {
    pub vm: VmName,
    pub name: String,
}

#[derive(Clone, Debug)]
pub enum OperationState {
    Pending,
    Done,
    Failed(CloudError),
}

#[derive(Clone, Debug)]
pub struct Vm {
    pub name: VmName,
    pub instance_id: u64,
    pub power: Power,
    pub created_at: Option<DateTime<Utc>>,
    /// The path or URL of its VPC network.
    pub network: Option<String>,
    pub internal_address: Option<String>,
    pub external_address: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Power {
    Starting,
    Running,
    /// Its processes may still run, now or later.
    Stopping,
    Stopped,
}

/// What a VM's agent has made known through the cloud.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AgentMark {
    /// It is certain that no agent ever started.
    None,
    /// Or it cannot be ruled out.
    Started,
    /// No manager came for too long. It runs no job, and takes none.
    Abandoned,
}

/// Typed by what the caller should do next.
#[derive(Clone, Debug, thiserror::Error)]
pub enum CloudError {
    /// Try elsewhere.
    #[error("{0}")]
    SoldOut(String),
    /// Make do with fewer VMs.
    #[error("{0}")]
    OverQuota(String),
    /// Make do with a smaller or slower disk, or else with fewer VMs.
    #[error("{advice}")]
    OverDiskQuota { quota: &'static str, advice: String },
    /// Repeat, with fresh credentials, and tell the operator if it lasts. The call had no effect.
    #[error("{0}")]
    Unauthenticated(String),
    /// Tell the operator.
    #[error("{0}")]
    Rejected(String),
    /// Slow down and repeat. The call had no effect.
    #[error("{0}")]
    RateLimited(String),
    /// Repeat. The call may have had its effect.
    #[error("{0}")]
    Unanswered(String),
}

impl CloudError {
    pub fn is_worth_repeating(&self) -> bool {
        matches!(self, Self::RateLimited(_) | Self::Unanswered(_) | Self::Unauthenticated(_))
    }

    pub fn label(&self) -> &'static str {
        match self {
            Self::SoldOut(_) => "sold_out",
            Self::OverQuota(_) | Self::OverDiskQuota { .. } => "over_quota",
            Self::Rejected(_) | Self::Unauthenticated(_) => "rejected",
            Self::RateLimited(_) => "rate_limited",
            Self::Unanswered(_) => "unanswered",
        }
    }
}

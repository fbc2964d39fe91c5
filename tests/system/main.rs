//! The real daemon, driven from outside.

#[path = "../harness/mod.rs"]
mod harness;
#[path = "../jobs/slots.rs"]
#[allow(dead_code)]
mod slots;
#[path = "../jobs/wire.rs"]
#[allow(dead_code)]
mod wire;

mod abandoned;
mod admin;
mod autoscaler;
mod bake;
mod buckets;
mod builders;
mod capacity;
mod check;
mod cold_jobs;
mod compute;
mod container_optimized;
mod credentials;
mod damage;
mod demo;
mod deploy;
mod disks;
mod doctor;
mod emulated;
mod fleet;
mod getting_in;
mod gitlab;
mod history;
mod holds;
mod host;
mod hostile;
mod layers;
mod long_notice;
mod machine;
mod neighbours;
mod networks;
mod nodes;
mod operation;
mod ownership;
mod permissions;
mod pool;
mod pool_examples;
mod preemption;
mod registration;
mod replay;
mod restart;
mod rotation;
mod scan;
mod scene;
mod shapes;
mod sharing;
mod sizes;
mod soak;
mod spending;
mod stopping;
mod templates;
mod upgrade;
mod vault;
mod warming;

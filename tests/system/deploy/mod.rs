//! spotrunner as it is deployed: the Terraform module, the packages, the unit, and `migrate`.

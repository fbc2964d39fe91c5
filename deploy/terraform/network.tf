locals {
  makes_network = var.existing_subnetwork == null
  makes_nat     = coalesce(var.cloud_nat, local.makes_network && !var.external_addresses)

  subnetwork      = local.makes_network ? one(google_compute_subnetwork.own).id : var.existing_subnetwork.id
  network         = local.makes_network ? one(google_compute_network.own).id : regex("projects/.*", one(data.google_compute_subnetwork.existing).network)
  network_project = local.makes_network ? var.project : split("/", local.subnetwork)[1]
  subnetwork_name = basename(local.subnetwork)
}

resource "google_compute_network" "own" {
  count = local.makes_network ? 1 : 0

  project                 = var.project
  name                    = var.name
  auto_create_subnetworks = false

  depends_on = [google_project_service.managers]

  lifecycle {
    precondition {
      condition     = local.builder_project == var.project
      error_message = "Managers and builders must be on one VPC, so builder_project needs a Shared VPC: name its subnetwork in existing_subnetwork."
    }
    precondition {
      condition     = local.makes_nat || var.external_addresses
      error_message = "With cloud_nat = false and external_addresses = false, nothing on a new network can reach GitLab. Turn one of them on."
    }
  }
}

resource "google_compute_subnetwork" "own" {
  count = local.makes_network ? 1 : 0

  project       = var.project
  name          = var.name
  region        = var.region
  network       = local.network
  ip_cidr_range = var.subnetwork_range
  # Caches then go to Cloud Storage without passing Cloud NAT, which charges by the byte.
  private_ip_google_access = true
}

data "google_compute_subnetwork" "existing" {
  count = local.makes_network ? 0 : 1

  project = split("/", var.existing_subnetwork.id)[1]
  region  = var.region
  name    = basename(var.existing_subnetwork.id)

  lifecycle {
    precondition {
      condition     = split("/", var.existing_subnetwork.id)[3] == var.region
      error_message = "existing_subnetwork is not in region ${var.region}."
    }
  }
}

resource "google_compute_router" "nat" {
  count = local.makes_nat ? 1 : 0

  project = local.network_project
  name    = var.name
  region  = var.region
  network = local.network
}

resource "google_compute_router_nat" "nat" {
  count = local.makes_nat ? 1 : 0

  project                            = local.network_project
  name                               = var.name
  region                             = var.region
  router                             = one(google_compute_router.nat).name
  nat_ip_allocate_option             = "AUTO_ONLY"
  source_subnetwork_ip_ranges_to_nat = "LIST_OF_SUBNETWORKS"
  # A package install opens more connections to one host than the default 64 ports allow.
  enable_dynamic_port_allocation      = true
  enable_endpoint_independent_mapping = false
  min_ports_per_vm                    = 256
  max_ports_per_vm                    = 8192

  subnetwork {
    name                    = local.subnetwork
    source_ip_ranges_to_nat = ["ALL_IP_RANGES"]
  }
}

# tests/system/deploy/terraform.rs reads these runs' outputs.

mock_provider "google" {
  mock_data "google_compute_zones" {
    defaults = { names = ["europe-north1-a", "europe-north1-b", "europe-north1-c"] }
  }
  mock_data "google_compute_subnetwork" {
    defaults = { network = "projects/example-network/global/networks/shared" }
  }
  mock_resource "google_compute_network" {
    defaults = { id = "projects/builds/global/networks/spotrunner" }
  }
  mock_resource "google_compute_subnetwork" {
    defaults = { id = "projects/builds/regions/europe-north1/subnetworks/spotrunner" }
  }
  mock_resource "google_project_iam_custom_role" {
    defaults = { name = "projects/builds/roles/custom" }
  }
}

variables {
  package = "README.md"
}

override_resource {
  target = module.spotrunner.google_service_account.manager
  values = { email = "manager@builds.iam.gserviceaccount.com" }
}

override_resource {
  target = module.spotrunner.google_service_account.builder
  values = { email = "builder@builds.iam.gserviceaccount.com" }
}

run "minimal" {
  module {
    source = "./examples/minimal"
  }
  variables {
    project = "builds"
  }

  assert {
    condition     = output.managers == { spotrunner-1 = "europe-north1-a" }
    error_message = "There should be one manager."
  }
}

run "helsinki" {
  module {
    source = "./examples/helsinki"
  }

  assert {
    condition     = sort(values(output.managers)) == tolist(["europe-north1-a", "europe-north1-b", "europe-north1-c"])
    error_message = "There should be a manager in each zone."
  }
}

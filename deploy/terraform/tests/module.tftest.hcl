mock_provider "google" {
  mock_data "google_compute_zones" {
    defaults = { names = ["europe-north1-c", "europe-north1-a", "europe-north1-b"] }
  }
  mock_data "google_compute_subnetwork" {
    defaults = { network = "https://www.googleapis.com/compute/v1/projects/host/global/networks/shared" }
  }
  mock_data "google_project" {
    defaults = { number = "1234" }
  }
  mock_resource "google_compute_network" {
    defaults = { id = "projects/managers/global/networks/spotrunner" }
  }
  mock_resource "google_compute_subnetwork" {
    defaults = { id = "projects/managers/regions/europe-north1/subnetworks/spotrunner" }
  }
  mock_resource "google_project_iam_custom_role" {
    defaults = { name = "projects/managers/roles/custom" }
  }
}

override_resource {
  target = google_service_account.manager
  values = { email = "manager@managers.iam.gserviceaccount.com" }
}

override_resource {
  target = google_service_account.builder
  values = { email = "builder@managers.iam.gserviceaccount.com" }
}

variables {
  project = "managers"
  region  = "europe-north1"
  package = { file = "README.md" }
  pools   = { default = { token_secret = "runner-token" } }
}

run "no_image_can_be_made_or_deleted_unless_a_pool_is_baked" {
  assert {
    condition     = length(google_project_iam_member.bake) == 0 && !contains(keys(google_project_iam_custom_role.manager), "bake")
    error_message = "The managers may bake."
  }
}

run "two_projects_need_a_shared_vpc" {
  command = plan
  variables {
    builder_project = "builders"
  }
  expect_failures = [google_compute_network.own]
}

run "a_new_network_needs_a_way_out" {
  command = plan
  variables {
    cloud_nat = false
  }
  expect_failures = [google_compute_network.own]
}

run "the_subnetwork_must_be_in_the_region" {
  command = plan
  variables {
    existing_subnetwork = { id = "projects/host/regions/us-east1/subnetworks/ci" }
  }
  expect_failures = [data.google_compute_subnetwork.existing]
}

run "the_zones_must_be_in_the_region" {
  command = plan
  variables {
    zones = ["us-east1-b"]
  }
  expect_failures = [google_compute_instance_template.manager]
}

run "builders_may_not_have_the_managers_account" {
  command = plan
  variables {
    existing_manager_account = { email = "shared@managers.iam.gserviceaccount.com" }
    existing_builder_account = { email = "shared@managers.iam.gserviceaccount.com" }
  }
  expect_failures = [google_service_account_iam_member.builders]
}

run "a_token_an_open_port_and_an_unchecked_package_are_refused" {
  command = plan
  variables {
    pools       = { default = { token_secret = "glrt-theTokenItself" } }
    http_ranges = ["0.0.0.0/0"]
    package     = { url = "https://example.com/spotrunner.deb" }
    managers    = 0
  }
  expect_failures = [var.pools, var.http_ranges, var.package, var.managers]
}

run "existing_parts_are_used" {
  command = plan
  variables {
    builder_project          = "builders"
    zones                    = ["europe-north1-b"]
    existing_subnetwork      = { id = "projects/host/regions/europe-north1/subnetworks/ci" }
    existing_bucket          = { name = "old-caches" }
    existing_manager_account = { email = "old-manager@managers.iam.gserviceaccount.com" }
    existing_builder_account = { email = "old-builder@builders.iam.gserviceaccount.com" }
    package                  = { url = "https://example.com/spotrunner.deb", sha256 = sha256("package") }
    pools                    = { default = { token_secret = "projects/vault/secrets/token" } }
  }

  assert {
    condition = 0 == sum([
      length(google_compute_network.own), length(google_compute_subnetwork.own), length(google_compute_router_nat.nat),
      length(google_storage_bucket.cache), length(google_storage_bucket.package),
      length(google_service_account.manager), length(google_service_account.builder),
    ])
    error_message = "Something was made although it exists."
  }
  assert {
    condition = alltrue([for text in [
      "google-project=builders", "google-network=projects/host/global/networks/shared",
      "google-subnetwork=projects/host/regions/europe-north1/subnetworks/ci",
      "google-service-account=old-builder@builders.iam.gserviceaccount.com", "old-caches",
    ] : strcontains(output.config["spotrunner-1"], "\"${text}\"")])
    error_message = "The config does not name the existing parts."
  }
  assert {
    condition = alltrue([
      google_compute_firewall.managers_to_builders.project == "host",
      google_project_iam_custom_role.manager["subnetwork"].project == "host",
      google_project_iam_custom_role.manager["project"].project == "builders",
      google_project_iam_member.builders.project == "builders",
      google_secret_manager_secret_iam_member.token["default"].project == "vault",
    ])
    error_message = "A rule or grant is in the wrong project."
  }
}

run "external_addresses_replace_the_nat" {
  command = plan
  variables {
    external_addresses = true
  }

  assert {
    condition     = length(google_compute_router_nat.nat) == 0 && length(google_compute_instance_template.manager["spotrunner-1"].network_interface[0].access_config) == 1
    error_message = "The manager should go out by its own address."
  }
  assert {
    condition     = contains(local.machine_options["default"], "google-use-internal-ip") && !contains(local.machine_options["default"], "google-use-internal-ip-only")
    error_message = "Builders should have an external address, and be reached by the internal one."
  }
}

run "a_manager_is_listed_by_its_group_which_alone_keeps_the_state_disk" {
  command = plan

  assert {
    condition     = try(length(one(google_compute_per_instance_config.manager["spotrunner-1"].preserved_state).metadata) > 0, false)
    error_message = "The provider may not find a per-instance config that preserves nothing."
  }
  assert {
    condition     = alltrue([for state in google_compute_per_instance_config.manager["spotrunner-1"].preserved_state : length(state.disk) == 0])
    error_message = "A disk in the per-instance config would take the place of the group's."
  }
  assert {
    condition = alltrue([
      one(google_compute_instance_group_manager.manager["spotrunner-1"].stateful_disk).device_name == "state",
      google_compute_instance_group_manager.manager["spotrunner-1"].name == "spotrunner-1",
    ])
    error_message = "A deployment that exists would lose its state disk, which is known by these names."
  }
}

run "four_managers_and_three_pools" {
  variables {
    managers    = 4
    http_ranges = ["10.0.0.0/8"]
    labels      = { team = "platform" }
    prices = {
      currency = "EUR"
      standard = { n2-standard-2 = 0.1 }
      regions  = { europe-north1 = { spot = { n2-standard-2 = 0.02 } } }
    }
    pools = {
      small = { token_secret = "small-token", limit = 3, bake = true, spotrunner_toml = "rerun = \"always\"" }
      fixed = { token_secret = "fixed-token", limit = 2, min_builders = 2, instance_template = "projects/managers/global/instanceTemplates/ssd" }
      large-on-demand = {
        token_secret    = "large-token"
        limit           = 2
        spot            = false
        labels          = { cost-centre = "42" }
        machine_options = ["google-metadata=note=\"<$${text}>\" \\ %%{ as it is }\nsecond line"]
      }
    }
  }

  assert {
    condition = output.managers == {
      spotrunner-1 = "europe-north1-a", spotrunner-2 = "europe-north1-b"
      spotrunner-3 = "europe-north1-c", spotrunner-4 = "europe-north1-a"
    }
    error_message = "The managers are not spread over the zones."
  }
  assert {
    condition     = strcontains(output.config["spotrunner-1"], "regions.\"europe-north1\".spot.\"n2-standard-2\" = 0.02")
    error_message = "A region's price is not in the config."
  }
  assert {
    condition     = length(distinct([for config in output.config : regex("manager_id = .*", config)])) == 4
    error_message = "Two managers share an id."
  }
  assert {
    condition     = alltrue([for name, zone in output.managers : regex("google-zone=([^\"]*)", output.config[name])[0] == zone])
    error_message = "A manager does not try its own zone first."
  }
  assert {
    condition = alltrue([for name, group in google_compute_instance_group_manager.manager : alltrue([
      google_compute_per_instance_config.manager[name].name == name,
      one(group.update_policy).replacement_method == "RECREATE",
      one(group.stateful_disk).device_name == google_compute_instance_template.manager[name].disk[1].device_name,
      strcontains(google_compute_instance_template.manager[name].metadata["user-data"], "google-${one(group.stateful_disk).device_name} /var/lib/spotrunner"),
    ])])
    error_message = "A recreated manager would lose its name or its state."
  }
  assert {
    condition     = length(google_compute_router_nat.nat) == 1 && length(google_compute_instance_template.manager["spotrunner-1"].network_interface[0].access_config) == 0
    error_message = "By default outbound traffic uses Cloud NAT alone."
  }
  assert {
    condition = alltrue([for option in [
      "google-use-internal-ip-only", "google-tags=spotrunner-builder", "engine-registry-mirror=https://mirror.gcr.io",
      "google-label=pool:large-on-demand", "google-label=cost-centre:42", "google-label=team:platform",
    ] : contains(local.machine_options["large-on-demand"], option)])
    error_message = "Builders lack an option."
  }
  assert {
    condition     = contains(local.machine_options["small"], "google-preemptible") && !contains(local.machine_options["large-on-demand"], "google-preemptible")
    error_message = "spot is not passed on."
  }
  assert {
    condition     = alltrue([for disk in google_compute_instance_template.manager["spotrunner-1"].disk : disk.labels["team"] == "platform"])
    error_message = "A manager's disk has no cost label."
  }
  assert {
    condition = alltrue([for rule in concat([google_compute_firewall.managers_to_builders], values(google_compute_firewall.to_managers)) :
      google_compute_firewall.deny_builders.priority < rule.priority && rule.priority < google_compute_firewall.deny_the_rest.priority
    ]) && google_compute_firewall.deny_the_rest.priority < 1000
    error_message = "The firewall's rules are in the wrong order."
  }
  assert {
    condition = alltrue([
      google_compute_firewall.deny_builders.source_tags == toset(["spotrunner-builder"]),
      google_compute_firewall.deny_builders.target_tags == toset(["spotrunner-builder", "spotrunner-manager"]),
      google_compute_firewall.managers_to_builders.source_tags == google_compute_instance_template.manager["spotrunner-1"].tags,
      one(google_compute_firewall.managers_to_builders.allow).ports == tolist(["22"]),
      google_compute_firewall.to_managers["http"].source_ranges == toset(["10.0.0.0/8"]),
      one(google_compute_firewall.to_managers["http"].allow).ports == tolist(["9252"]),
    ])
    error_message = "The firewall admits the wrong traffic."
  }
  assert {
    condition = alltrue([for name, role in google_project_iam_custom_role.manager :
      role.permissions == toset(jsondecode(file("permissions.json"))[name])
    ])
    error_message = "A role differs from permissions.json."
  }
  assert {
    condition     = length(google_project_iam_member.bake) == 1 && length([for data in local.cloud_init : data if strcontains(data, "spotrunner-bake.timer")]) == 1
    error_message = "Not exactly one manager bakes."
  }
  assert {
    condition = alltrue([for grant in concat(
      [google_project_iam_member.builders, google_compute_subnetwork_iam_member.builders, google_storage_bucket_iam_member.cache],
      [google_service_account_iam_member.builders, google_service_account_iam_member.signing],
      google_storage_bucket_iam_member.package, values(google_secret_manager_secret_iam_member.token),
    ) : grant.member == "serviceAccount:manager@managers.iam.gserviceaccount.com"])
    error_message = "Someone other than the managers was granted a role."
  }
  assert {
    condition     = one(one(one(google_storage_bucket.cache).lifecycle_rule).condition).age == 14
    error_message = "Caches do not expire."
  }
}

# An f1-micro manager in each zone of Hamina, with builders in a second project on the company's
# Shared VPC. Each manager keeps one builder warm during office hours in Helsinki.

variable "package" {
  description = "The .deb that scripts/package built."
  type        = string
}

module "spotrunner" {
  source = "../.."

  name       = "gitlab"
  gitlab_url = "https://gitlab.example.com/"
  package    = { file = var.package }
  labels     = { team = "platform" }

  project             = "example-ci-managers"
  builder_project     = "example-ci-builders"
  region              = "europe-north1"
  zones               = ["europe-north1-a", "europe-north1-b", "europe-north1-c"]
  existing_subnetwork = { id = "projects/example-network/regions/europe-north1/subnetworks/ci" }
  cloud_nat           = true
  http_ranges         = ["10.10.0.0/24"]

  managers             = 3
  manager_machine_type = "f1-micro"

  pools = {
    autoscale = {
      token_secret    = "runner-token"
      limit           = 10
      machine_types   = ["n2-standard-2"]
      disk_size_gb    = 30
      disk_type       = "pd-ssd"
      machine_options = ["google-min-cpu-platform=Intel Cascade Lake"]
      privileged      = true
      cache_path      = "gitlab-ci/runner-cache"
      docker_toml     = "volumes = [\"/cache\"]"

      idle_count = 1
      idle_time  = 600
      periods = [{
        periods    = ["* * 0-9,16-23 * * mon-fri *", "* * * * * sat,sun *"]
        timezone   = "Europe/Helsinki"
        idle_count = 0
        idle_time  = 120
      }]
    }
  }
}

output "managers" {
  value = module.spotrunner.managers
}

output "config" {
  value = module.spotrunner.config
}

output "prometheus" {
  value = module.spotrunner.prometheus
}

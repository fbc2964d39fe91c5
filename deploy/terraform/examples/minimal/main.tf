# One manager and one pool of Spot builders, on a network of their own.

variable "project" {
  type = string
}

variable "package" {
  description = "The .deb that scripts/package built."
  type        = string
}

variable "gitlab_url" {
  type    = string
  default = "https://gitlab.com"
}

module "spotrunner" {
  source = "../.."

  project    = var.project
  region     = "europe-north1"
  gitlab_url = var.gitlab_url
  package    = { file = var.package }

  pools = {
    default = { token_secret = "runner-token" }
  }
}

output "managers" {
  value = module.spotrunner.managers
}

output "config" {
  value = module.spotrunner.config
}

locals {
  builder_project = coalesce(var.builder_project, var.project)
  zones           = var.zones != null ? var.zones : sort(one(data.google_compute_zones.region).names)
  labels          = merge(var.labels, { deployment = var.name })
  http_port       = 9252

  # The last three serve `spotrunner doctor`.
  builder_apis = ["compute", "iam", "cloudresourcemanager", "cloudquotas", "orgpolicy"]
}

resource "google_project_service" "managers" {
  for_each = toset(concat(local.builder_apis, ["iamcredentials", "secretmanager", "storage"]))

  project            = var.project
  service            = "${each.key}.googleapis.com"
  disable_on_destroy = false
}

resource "google_project_service" "builders" {
  for_each = toset(local.builder_project == var.project ? [] : local.builder_apis)

  project            = local.builder_project
  service            = "${each.key}.googleapis.com"
  disable_on_destroy = false
}

data "google_compute_zones" "region" {
  count = var.zones == null ? 1 : 0

  project = var.project
  region  = var.region

  depends_on = [google_project_service.managers]
}

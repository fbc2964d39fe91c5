locals {
  cache_bucket = var.existing_bucket == null ? one(google_storage_bucket.cache).name : var.existing_bucket.name

  # A bucket's name is global and at most 63 long; a project's id may hold a domain.
  bucket_prefix = "${regex("[^:]*$", var.project)}-${var.name}"

  uploads_package = var.package.file != null
  package_sha256  = local.uploads_package ? filesha256(var.package.file) : var.package.sha256
  package_url     = local.uploads_package ? "gs://${one(google_storage_bucket.package).name}/${google_storage_bucket_object.package[0].name}" : var.package.url
}

resource "google_storage_bucket" "cache" {
  count = var.existing_bucket == null ? 1 : 0

  project                     = var.project
  name                        = "${local.bucket_prefix}-cache"
  location                    = var.region
  labels                      = local.labels
  uniform_bucket_level_access = true
  public_access_prevention    = "enforced"
  force_destroy               = true

  lifecycle_rule {
    condition {
      age = var.cache_days
    }
    action {
      type = "Delete"
    }
  }

  # By default each overwritten cache would be kept, and billed, for a week.
  soft_delete_policy {
    retention_duration_seconds = 0
  }

  depends_on = [google_project_service.managers]
}

# Not the cache's bucket, where objects expire and managers may write.
resource "google_storage_bucket" "package" {
  count = local.uploads_package ? 1 : 0

  project                     = var.project
  name                        = "${local.bucket_prefix}-package"
  location                    = var.region
  labels                      = local.labels
  uniform_bucket_level_access = true
  public_access_prevention    = "enforced"

  depends_on = [google_project_service.managers]
}

resource "google_storage_bucket_object" "package" {
  count = local.uploads_package ? 1 : 0

  bucket = one(google_storage_bucket.package).name
  name   = "spotrunner-${local.package_sha256}.deb"
  source = var.package.file
}

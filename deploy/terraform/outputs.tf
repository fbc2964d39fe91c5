locals {
  manager_zones = { for name, group in google_compute_instance_group_manager.manager : name => group.zone }
}

output "managers" {
  description = "Each manager's name, with its zone."
  value       = local.manager_zones
}

output "manager_account" {
  description = "The managers' service account."
  value       = local.manager_account
}

output "builder_account" {
  description = "The builders' service account. Every job can use the roles that you give it."
  value       = local.builder_account
}

output "subnetwork" {
  description = "The subnetwork of managers and builders."
  value       = local.subnetwork
}

output "cache_bucket" {
  description = "The bucket that holds the caches."
  value       = local.cache_bucket
}

output "config" {
  description = "Each manager's config.toml, which holds no secret."
  value       = local.config
}

output "prometheus" {
  description = "For prometheus.yml: finds the managers through Compute Engine. Prometheus needs compute.instances.list, and an address in http_ranges."
  value = yamlencode({
    scrape_configs = [{
      job_name = "spotrunner"
      gce_sd_configs = [for zone in distinct(values(local.manager_zones)) : {
        project = var.project
        zone    = zone
        filter  = "(labels.deployment = ${var.name}) (labels.role = manager)"
        port    = local.http_port
      }]
      # A recreated manager has a new address, but keeps its name.
      relabel_configs = [{ source_labels = ["__meta_gce_instance_name"], target_label = "instance" }]
    }]
  })
}

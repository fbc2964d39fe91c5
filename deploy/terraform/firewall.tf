# A lower priority wins. All of these beat the rules that an existing network has at the default, 1000.

locals {
  manager_tag = "${var.name}-manager"
  builder_tag = "${var.name}-builder"

  ways_to_managers = {
    ssh  = { port = 22, ranges = var.ssh_ranges }
    http = { port = local.http_port, ranges = var.http_ranges }
  }
}

# Comes first because http_ranges or ssh_ranges may well include the builders' addresses.
resource "google_compute_firewall" "deny_builders" {
  project     = local.network_project
  name        = "${var.name}-deny-builders"
  network     = local.network
  priority    = 700
  source_tags = [local.builder_tag]
  target_tags = [local.manager_tag, local.builder_tag]

  deny {
    protocol = "all"
  }
}

resource "google_compute_firewall" "managers_to_builders" {
  project     = local.network_project
  name        = "${var.name}-managers-to-builders"
  network     = local.network
  priority    = 800
  source_tags = [local.manager_tag]
  target_tags = [local.builder_tag]

  allow {
    protocol = "tcp"
    ports    = ["22"]
  }
}

resource "google_compute_firewall" "to_managers" {
  for_each = { for name, way in local.ways_to_managers : name => way if length(way.ranges) > 0 }

  project       = local.network_project
  name          = "${var.name}-${each.key}-to-managers"
  network       = local.network
  priority      = 800
  source_ranges = each.value.ranges
  target_tags   = [local.manager_tag]

  allow {
    protocol = "tcp"
    ports    = [tostring(each.value.port)]
  }
}

resource "google_compute_firewall" "deny_the_rest" {
  project       = local.network_project
  name          = "${var.name}-deny-the-rest"
  network       = local.network
  priority      = 900
  source_ranges = ["0.0.0.0/0"]
  target_tags   = [local.manager_tag, local.builder_tag]

  deny {
    protocol = "all"
  }
}

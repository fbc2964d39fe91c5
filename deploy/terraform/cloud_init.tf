locals {
  state_disk = "state"

  token_variables = { for name, _ in var.pools : name => "RUNNER_TOKEN_${upper(replace(name, "-", "_"))}" }

  # What an instance template decides by itself.
  shape_options = {
    for name, pool in var.pools : name => concat(
      [
        "google-network=${local.network}",
        "google-subnetwork=${local.subnetwork}",
        "google-service-account=${local.builder_account}",
        "google-machine-image=${pool.machine_image}",
        "google-disk-size=${pool.disk_size_gb}",
      ],
      var.external_addresses ? [] : ["google-use-internal-ip-only"],
      pool.disk_type == null ? [] : ["google-disk-type=${pool.disk_type}"],
      [for type in pool.machine_types : "google-machine-type=${type}"],
    )
  }

  machine_options = {
    for name, pool in var.pools : name => concat(
      ["google-project=${local.builder_project}", "google-use-internal-ip", "google-tags=${local.builder_tag}"],
      pool.instance_template == null ? local.shape_options[name] : [],
      pool.spot ? ["google-preemptible"] : [],
      [for key, value in merge(local.labels, pool.labels, { role = "builder", pool = name }) : "google-label=${key}:${value}"],
      var.docker_hub_mirror == null ? [] : ["engine-registry-mirror=${var.docker_hub_mirror}"],
      pool.machine_options,
    )
  }

  config = {
    for manager, zone in local.managers : manager => templatefile("${path.module}/manager/config.toml.tftpl", {
      # Unlike the default id, this outlasts the VM, and differs between projects that share their builders'.
      manager_id      = "${manager}-${substr(sha256(var.project), 0, 6)}"
      name            = var.name
      http_port       = local.http_port
      gitlab_url      = var.gitlab_url
      cache_bucket    = local.cache_bucket
      pools           = var.pools
      prices          = var.prices
      token_variables = local.token_variables
      machine_options = local.machine_options
      zones           = distinct(concat([zone], local.zones))
    })
  }

  cloud_init = {
    for manager, _ in local.managers : manager => "#cloud-config\n${yamlencode({
      write_files = concat(
        [for path, content in {
          "/etc/gitlab-runner/config.toml"                      = local.config[manager]
          "/etc/gitlab-runner/.runner_system_id"                = "s_${substr(sha256("${var.project}/${manager}"), 0, 12)}"
          "/etc/spotrunner/package"                             = "${local.package_url} ${local.package_sha256}\n"
          "/etc/spotrunner/secrets"                             = join("", [for name, secret in local.token_secrets : "${local.token_variables[name]} ${secret}\n"])
          "/etc/systemd/system/spotrunner-install.service"      = file("${path.module}/manager/spotrunner-install.service")
          "/etc/systemd/system/spotrunner.service.d/token.conf" = file("${path.module}/manager/token.conf")
        } : { path = path, content = content, permissions = "0644" }],
        # Any manager's bake serves them all, so only the first makes one.
        [for path, content in {
          "/etc/systemd/system/spotrunner-bake.service.d/token.conf"   = file("${path.module}/manager/token.conf")
          "/etc/systemd/system/spotrunner-install.service.d/bake.conf" = "[Service]\nExecStart=/bin/systemctl enable --now --no-block spotrunner-bake.timer\n"
        } : { path = path, content = content, permissions = "0644" } if local.bakes && manager == keys(local.managers)[0]],
        [
          {
            path        = "/usr/local/sbin/spotrunner-boot"
            content     = file("${path.module}/manager/boot.sh")
            permissions = "0755"
          },
          # systemd formats the disk only if it is blank, and mounts it before the service starts.
          {
            path    = "/etc/fstab"
            content = "/dev/disk/by-id/google-${local.state_disk} /var/lib/spotrunner ext4 nofail,x-systemd.makefs 0 2\n"
            append  = true
          },
        ],
      )
      runcmd = [
        ["systemctl", "daemon-reload"],
        ["systemctl", "enable", "--now", "--no-block", "spotrunner-install.service"],
      ]
    })}"
  }
}

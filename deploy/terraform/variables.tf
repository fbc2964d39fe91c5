variable "name" {
  description = "Starts the name of everything that the module makes."
  type        = string
  default     = "spotrunner"

  validation {
    condition     = can(regex("^[a-z][-a-z0-9]{1,17}[a-z0-9]$", var.name))
    error_message = "name must be 3 to 19 of a-z, 0-9 and -, starting with a letter and not ending in -."
  }
}

variable "project" {
  description = "The managers' project. It also holds the secrets and the buckets."
  type        = string
}

variable "builder_project" {
  description = "The builders' project, if it is another one. Needs existing_subnetwork, in a Shared VPC."
  type        = string
  default     = null
}

variable "region" {
  description = "Where everything runs."
  type        = string
}

variable "zones" {
  description = "The zones for managers and builders. By default, all of the region's."
  type        = list(string)
  default     = null

  validation {
    condition     = var.zones == null ? true : length(var.zones) > 0
    error_message = "zones must name a zone; leave it out to use all of the region's."
  }
}

variable "gitlab_url" {
  description = "GitLab's address."
  type        = string
  default     = "https://gitlab.com"

  validation {
    condition     = can(regex("^https?://[^\\s$]+$", var.gitlab_url))
    error_message = "gitlab_url must be a URL, such as https://gitlab.example.com."
  }
}

variable "package" {
  description = "spotrunner's .deb: a local `file`, which is uploaded to a private bucket, or a public `url` with its `sha256`."
  type = object({
    file   = optional(string)
    url    = optional(string)
    sha256 = optional(string)
  })

  validation {
    condition     = (var.package.file == null) != (var.package.url == null)
    error_message = "package needs either file or url. `scripts/package` builds the file."
  }
  validation {
    condition = var.package.url == null ? var.package.sha256 == null : (
      can(regex("^https://[^\\s'\"\\\\]+$", var.package.url)) && can(regex("^[0-9a-f]{64}$", var.package.sha256))
    )
    error_message = "package.url must be an https URL and come with package.sha256, in 64 lower-case hex digits. A file takes no sha256."
  }
}

variable "pools" {
  description = "One GitLab runner and its builders for each key. Counts hold for each manager. docs/deployment.md lists the attributes."
  type = map(object({
    token_secret      = string
    limit             = optional(number, 10)
    machine_types     = optional(list(string), ["n2-standard-2", "n2d-standard-2"])
    spot              = optional(bool, true)
    machine_image     = optional(string, "cos-cloud/global/images/family/cos-stable")
    disk_size_gb      = optional(number, 30)
    disk_type         = optional(string)
    instance_template = optional(string)
    bake              = optional(bool, false)
    min_builders      = optional(number, 0)
    idle_count        = optional(number, 0)
    idle_time         = optional(number, 300)
    max_builds        = optional(number, 0)
    periods = optional(list(object({
      periods    = list(string)
      timezone   = string
      idle_count = number
      idle_time  = number
    })), [])
    job_image       = optional(string, "debian:stable-slim")
    privileged      = optional(bool, false)
    cache_path      = optional(string, "")
    labels          = optional(map(string), {})
    machine_options = optional(list(string), [])
    docker_toml     = optional(string, "")
    spotrunner_toml = optional(string, "")
  }))

  validation {
    condition     = length(var.pools) > 0 && alltrue([for name, _ in var.pools : can(regex("^[a-z][a-z0-9]*(-[a-z0-9]+)*$", name)) && length(name) <= 20])
    error_message = "pools needs at least one pool. A pool's name is up to 20 of a-z, 0-9 and -, starting with a letter."
  }
  validation {
    condition = alltrue([
      for pool in var.pools : can(regex("^(projects/[-a-z0-9:.]+/secrets/)?[-\\w]+$", pool.token_secret)) && !startswith(pool.token_secret, "glrt-")
    ])
    error_message = "token_secret is the name of a Secret Manager secret, or projects/PROJECT/secrets/NAME. It is never the token itself."
  }
  validation {
    condition     = alltrue([for pool in var.pools : pool.limit >= max(1, pool.min_builders) && length(pool.machine_types) > 0])
    error_message = "A pool needs a limit of 1 or more, no lower than its min_builders, and at least one of machine_types."
  }
  validation {
    condition = alltrue(flatten([
      for pool in var.pools : [
        for count in concat([pool.limit, pool.min_builders, pool.disk_size_gb, pool.idle_count, pool.idle_time, pool.max_builds], pool.periods[*].idle_count, pool.periods[*].idle_time) :
        count >= 0 && floor(count) == count
      ]
    ]))
    error_message = "A pool's counts, sizes and times must be whole numbers, 0 or more."
  }
}

variable "managers" {
  description = "How many managers share the runners. They are spread over the zones in turn."
  type        = number
  default     = 1

  validation {
    condition     = contains(range(1, 21), var.managers)
    error_message = "managers must be a whole number from 1 to 20."
  }
}

variable "manager_machine_type" {
  description = "The managers' machine type, such as e2-micro or f1-micro."
  type        = string
  default     = "e2-micro"
}

variable "manager_disk_type" {
  description = "The type of the managers' disks. By default pd-balanced, or hyperdisk-balanced on a series without Persistent Disk. pd-standard needs no SSD quota, but is slow. A state disk that exists keeps its type."
  type        = string
  default     = null
}

variable "manager_image" {
  description = "The managers' image. It needs cloud-init, dpkg, curl and systemd 245 or later."
  type        = string
  default     = "ubuntu-os-cloud/ubuntu-minimal-2404-lts-amd64"
}

variable "labels" {
  description = "Labels for every VM, disk and bucket."
  type        = map(string)
  default     = {}
}

# Each existing_ variable is an object, so that it may come from a resource that is not made yet.
variable "existing_subnetwork" {
  description = "Use this subnetwork, and make no network. `id` is projects/PROJECT/regions/REGION/subnetworks/NAME."
  type = object({
    id = string
  })
  default = null

  validation {
    condition     = var.existing_subnetwork == null || can(regex("^projects/[^/]+/regions/[^/]+/subnetworks/[^/]+$", var.existing_subnetwork.id))
    error_message = "Write existing_subnetwork.id as projects/PROJECT/regions/REGION/subnetworks/NAME."
  }
}

variable "subnetwork_range" {
  description = "The addresses of the subnetwork that the module makes."
  type        = string
  default     = "10.80.0.0/20"
}

variable "cloud_nat" {
  description = "Make a Cloud NAT for the subnetwork. By default one is made for a new network without external_addresses."
  type        = bool
  default     = null
}

variable "external_addresses" {
  description = "Give each VM an external address, for outbound traffic. The firewall still blocks all inbound traffic."
  type        = bool
  default     = false
}

variable "http_ranges" {
  description = "The ranges that may reach the managers' HTTP port, 9252: Prometheus and operators."
  type        = list(string)
  default     = []

  validation {
    condition     = alltrue([for range in var.http_ranges : can(cidrnetmask(range)) && !endswith(range, "/0")])
    error_message = "http_ranges takes IPv4 ranges such as 10.1.0.0/24, and not the whole internet."
  }
}

variable "ssh_ranges" {
  description = "The ranges that may reach the managers over SSH. The default is Identity-Aware Proxy's."
  type        = list(string)
  default     = ["35.235.240.0/20"]

  validation {
    condition     = alltrue([for range in var.ssh_ranges : can(cidrnetmask(range)) && !endswith(range, "/0")])
    error_message = "ssh_ranges takes IPv4 ranges such as 10.1.0.0/24, and not the whole internet."
  }
}

variable "existing_bucket" {
  description = "Keep caches in this bucket of the managers' project, and make none. Its expiry rule is left to you."
  type = object({
    name = string
  })
  default = null
}

variable "cache_days" {
  description = "The bucket that the module makes deletes a cache this many days after it was last saved."
  type        = number
  default     = 14

  validation {
    condition     = var.cache_days >= 1 && floor(var.cache_days) == var.cache_days
    error_message = "cache_days must be a whole number, 1 or more."
  }
}

variable "existing_manager_account" {
  description = "Run the managers as this service account of their project, and make none. It is granted what they need."
  type = object({
    email = string
  })
  default = null
}

variable "existing_builder_account" {
  description = "Run the builders as this service account of their project, and make none. Every job can use its roles."
  type = object({
    email = string
  })
  default = null
}

variable "docker_hub_mirror" {
  description = "Builders try this mirror before Docker Hub; null for none."
  type        = string
  default     = "https://mirror.gcr.io"
}

variable "prices" {
  description = "The price of one VM for one hour, by machine type, as `spotrunner prices` finds it. A region's own win."
  type = object({
    currency = optional(string, "USD")
    spot     = optional(map(number), {})
    standard = optional(map(number), {})
    regions = optional(map(object({
      spot     = optional(map(number), {})
      standard = optional(map(number), {})
    })), {})
  })
  default = null
}

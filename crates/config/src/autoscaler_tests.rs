use std::{fs, path::Path, time::Duration};

use spotrunner_cloud::Throttle;
use spotrunner_pool::{Idle, Schedule, Section};

use super::{ConfigError, Document, Loaded, Pool, Runner, parse_with};

const GROUP: &str = "plugin_config = { name = 'ci', project = 'builds', zone = 'europe-north1-a' }";
const MACHINE: &str = "[[runners]]\nname = 'old'\nurl = 'https://gitlab.test'\ntoken = 'o'\nexecutor = 'docker+machine'\n\
    machine = { MachineDriver = 'google', MachineOptions = ['google-project=builds', 'google-no-service-account'] }\n";

/// `keys` begin in `[runners.autoscaler]`.
fn runner(executor: &str, head: &str, keys: &str) -> String {
    format!(
        "[[runners]]\nname = 'new'\nurl = 'https://gitlab.test'\ntoken = 't'\nexecutor = '{executor}'\n{head}\n\
         [runners.autoscaler]\nplugin = 'googlecloud'\n{GROUP}\n{keys}\n"
    )
}

fn file(keys: &str) -> String {
    runner("docker-autoscaler", "", keys)
}

fn read(text: &str) -> Result<Loaded, ConfigError> {
    let variable = |name: &str| {
        [("TZ", "UTC"), ("GOOGLE_ZONE", "us-east1-b")].iter().find(|it| it.0 == name).map(|it| it.1.into())
    };
    parse_with(&format!("concurrent = 40\n{text}"), Path::new("config.toml"), &variable)
}

#[track_caller]
fn first(text: &str) -> Runner {
    read(text).unwrap().settings.runners.remove(0)
}

#[track_caller]
fn pool(keys: &str) -> Pool {
    first(&file(keys)).pool.unwrap()
}

#[track_caller]
fn warnings(text: &str) -> String {
    read(text).unwrap().warnings.iter().map(|warning| warning.unplaced() + "\n").collect()
}

#[test]
fn the_plugin_is_known_under_each_of_its_names() {
    for name in [
        "googlecloud:latest",
        "googlecloud:1.1",
        "fleeting-plugin-googlecompute",
        "/usr/local/bin/fleeting-plugin-googlecloud",
        "gitlab-org/fleeting/plugins/googlecloud",
        "registry.example.com:5000/plugins/googlecloud:1.0.0",
    ] {
        assert_eq!(warnings(&file("").replace("googlecloud", name)), "", "{name}");
    }
}

#[test]
fn what_cannot_be_run_or_restricted_is_refused_by_name() {
    let cases = [
        (file("").replace("googlecloud", "aws:latest"), r#"the plugin is "aws""#),
        (file("").replace("googlecloud", "googlecloud/azure"), r#"the plugin is "azure""#),
        (file("").replace("plugin = 'googlecloud'", ""), "no plugin is named"),
        (file("connector_config.os = 'windows'"), r#"os is "windows""#),
        (file("connector_config.protocol = 'winrm+https'"), "not Windows"),
        (runner("instance", "shell = 'powershell'", ""), "Windows is not supported"),
        (file("vm_isolation.enabled = true"), "vm_isolation.enabled: is not supported"),
        (file("connector_config.protocol_port = 2222"), "protocol_port: is not supported"),
        (runner("instance", "use_slot_cgroups = true", ""), "use_slot_cgroups: is not supported"),
        (file("connector_config.username = 'a b'"), "Linux user name"),
        (file("").replace("name = 'ci', ", ""), "plugin_config.name: is missing"),
        (file("").replace("europe-north1-a", "Finland"), "plugin_config.zone: is not valid"),
        (file("policy = [{ periods = ['* * 9-17 * * mon-fri *'] }]"), "needs five"),
        (file("policy = [{ timezone = 'Helsinki' }]"), "IANA"),
        (file("[runners.spotrunner]\nzones = ['europe']"), "zones: an entry is not valid"),
        (file("[runners.spotrunner]\nsecure_boot = true"), "template decides"),
        (file("max_instances = 2\n[runners.spotrunner]\nmin_builders = 3"), "above max_instances"),
    ];
    for (text, expected) in cases {
        let error = read(&text).unwrap_err().to_string();
        assert!(error.contains(expected), "{expected} is not in {error}");
    }
}

#[test]
fn a_faulty_autoscaler_does_not_stop_the_runners_that_earlier_releases_ran() {
    let faulty = file("vm_isolation.enabled = true");
    let Loaded { settings, warnings } = read(&(faulty.clone() + MACHINE)).unwrap();
    assert_eq!((settings.runners.len(), &*settings.runners[0].name, settings.skipped), (1, "old", vec!["new".into()]));
    assert!(warnings[0].unplaced().contains("this runner is skipped: is not supported"), "{warnings:?}");
    assert!(read(&(faulty + &file(""))).is_err());
    assert!(read(&(file("") + &MACHINE.replace("builds", "Builds"))).is_err());
}

#[test]
fn each_key_without_effect_is_named_and_no_secret_is_shown() {
    let keys = "update_interval = '1m'\nupdate_interval_when_expecting = '2s'\ndeletion_retry_interval = '1m'\n\
        shutdown_deletion_interval = '9s'\nshutdown_deletion_retries = 3\nfailure_threshold = 3\n\
        reservation_throttling = true\nlog_internal_ip = true\nlog_external_ip = true\nstate_storage.enabled = true\n\
        instance_life_duration_buckets = [1.0]\nvm_isolation.image = 'macos'\nconnector_config.arch = 'amd64'\n\
        connector_config.password = 's3cr3t'\nconnector_config.key_path = '/key'\nconnector_config.keepalive = '9s'\n\
        connector_config.use_static_credentials = true\nconnector_config.timeout = '9s'\n\
        [[runners.autoscaler.policy]]\npreemptive_mode = true\nscale_factor_limit = 3\n\
        [runners.instance]\nallowed_images = ['a']\nuse_common_build_dir = true";
    let said = warnings(&runner("instance", "", keys));
    let written =
        keys.lines().filter_map(|line| line.split_once(" = ")).map(|(key, _)| key.trim_end_matches(".enabled"));
    for key in written {
        assert!(said.contains(&format!("{key}: has no effect")), "{key} is not in {said}");
    }
    assert!(!said.contains("s3cr3t") && !said.contains("not a known key"), "{said}");
    assert!(
        warnings(&file("").replace("name = 'ci'", "name = 'ci', endpoint = 'a'")).contains("endpoint: is not a known")
    );
}

#[test]
fn the_zeros_that_gitlab_runner_writes_back_mean_nothing() {
    let keys = "capacity_per_instance = 0\nmax_use_count = 0\nmax_instances = 0\nupdate_interval = '0s'\n\
        instance_acquire_timeout = '0s'\nscale_throttle = { limit = 0, burst = 0 }\nvm_isolation.connector_config = {}\n\
        connector_config = { os = '', protocol_port = 0, username = '', keepalive = '0s', timeout = '0s' }";
    assert_eq!(warnings(&file(keys)), "");
    let Pool { policy, shape, setup, .. } = pool(keys);
    assert_eq!((policy.slots, policy.max_builds, policy.limit, shape.throttle), (1, None, None, None));
    assert_eq!((&*shape.username, setup.patience), ("spotrunner", Duration::from_secs(900)));
}

#[test]
fn limit_bounds_jobs_and_vms_and_max_instances_only_vms() {
    for (head, keys, jobs, vms) in [
        ("", "max_instances = 3", None, Some(3)),
        ("limit = 12", "max_instances = 3", Some(12), Some(3)),
        ("limit = 2", "max_instances = 3", Some(2), Some(2)),
    ] {
        let runner = first(&runner("docker-autoscaler", head, keys));
        assert_eq!((runner.limit, runner.pool.unwrap().policy.limit), (jobs, vms));
    }
}

#[test]
fn capacity_gives_the_slots_unless_jobs_per_builder_does() {
    for (keys, slots, warning) in [
        ("capacity_per_instance = 4", 4, ""),
        ("capacity_per_instance = 4\n[runners.spotrunner]\njobs_per_builder = 2", 2, "jobs_per_builder is set too"),
        ("capacity_per_instance = 100", 64, "counts as 64"),
        ("capacity_per_instance = 5\nmax_use_count = 1", 5, "counts as 1, since max_use_count"),
    ] {
        let (Pool { policy, setup, .. }, said) = (pool(keys), warnings(&file(keys)));
        assert_eq!((policy.slots, setup.slots, policy.idle_counts_slots), (slots, slots, true));
        assert!(said.contains(warning) && said.is_empty() == warning.is_empty(), "{said}");
    }
}

#[test]
fn the_last_matching_policy_holds() {
    let policies = "policy = [{ idle_count = 9, periods = ['* 3 * * *'] }, { idle_count = 1, idle_time = '1m' }, \
        { idle_count = 2, periods = ['* 8-15 * * mon-fri'], timezone = 'Asia/Tokyo' }, { periods = ['30 0 * * *'] }]";
    let schedule = pool(policies).policy.schedule;
    let at = |time: &str| schedule.at(format!("2027-01-13T{time}Z").parse().unwrap());
    assert_eq!(["03:10:00", "06:59:59", "07:00:00", "00:30:59"].map(|time| at(time).count), [2, 2, 1, 0]);
    assert_eq!((at("07:00:00").time.as_secs(), schedule.largest_idle_count()), (60, 2));
    assert!(warnings(&file(policies)).contains("those above it never apply"));
    assert_eq!(pool("").policy.schedule.otherwise(), Idle { time: Duration::from_secs(300), ..Idle::default() });
}

#[test]
fn a_scale_factor_ends_at_its_limit_or_at_what_the_most_jobs_bring() {
    for (head, limit, most) in [("", "", 20), ("limit = 10", "", 5), ("", ", scale_factor_limit = 7", 7)] {
        let keys = format!("policy = [{{ idle_count = 2, scale_factor = 0.5{limit} }}]");
        let schedule = first(&runner("instance", head, &keys)).pool.unwrap().policy.schedule;
        assert_eq!([0, 8, 40].map(|busy| schedule.otherwise().target(busy)), [2, 4, most]);
        assert_eq!(schedule.largest_idle_count(), most);
    }
}

#[test]
fn another_engines_socket_is_refused_and_a_spot_that_is_false_is_named() {
    let with_host = |host: &str| file(&format!("[runners.docker]\nhost = 'unix://{host}'"));
    assert!(read(&with_host("/run/podman/podman.sock")).unwrap_err().to_string().contains("/var/run/docker.sock"));
    assert!(read(&with_host("/var/run/docker.sock")).is_ok());
    assert!(warnings(&file("[runners.spotrunner]\nspot = false")).contains("a template for Spot VMs"));
}

#[test]
fn the_throttles_defaults_are_gitlab_runners() {
    let of = |keys| pool(keys).shape.throttle.map(|Throttle { per_second, burst }| (per_second, burst));
    assert_eq!(of("scale_throttle.limit = 2"), Some((2, 2)));
    assert_eq!(of("scale_throttle.limit = 2\nmax_instances = 9"), Some((2, 9)));
    assert_eq!(of("scale_throttle.burst = 5"), Some((100, 5)));
    assert_eq!(of("scale_throttle = { limit = -1, burst = 5 }"), None);
}

#[test]
fn an_instance_job_has_no_docker_and_counts_as_privileged() {
    let keys = "max_use_count = 1\n[runners.instance]\nuse_common_build_dir = true";
    let instance = first(&runner("instance", "", keys));
    assert_eq!(instance.executor(), "instance");
    assert!(instance.job.docker.is_none() && instance.job.common_build_dir && instance.pool.unwrap().policy.privileged);
    assert!(!first(&runner("instance", "", &keys.replace("count = 1", "count = 2"))).job.common_build_dir);
    assert_eq!(first(&file("")).executor(), "docker-autoscaler");
    assert_eq!(["", "[runners.docker]\nprivileged = true"].map(|keys| pool(keys).policy.privileged), [false, true]);
}

#[test]
fn own_zones_and_machine_types_replace_the_groups() {
    let placed = |text: &str| {
        let placements = first(text).pool.unwrap().policy.placements;
        Vec::from_iter(placements.iter().map(ToString::to_string)).join(", ")
    };
    assert_eq!(placed(&file("")), "standard template in europe-north1-a");
    assert_eq!(placed(&file("").replace("north1-a", "west1")), "standard template in europe-west1-*");
    assert_eq!(
        placed(&file("[runners.spotrunner]\nzones = ['us-a1-b', 'us-a2']\nmachine_types = ['n2', 'e2']\nspot = true")),
        "Spot n2 in us-a1-b, Spot n2 in us-a2-*, Spot e2 in us-a1-b, Spot e2 in us-a2-*"
    );
    let shape = pool("[runners.spotrunner]\ninstance_template = 't'").shape;
    assert_eq!((shape.group, shape.template.as_deref()), (None, Some("projects/builds/global/instanceTemplates/t")));
    assert!(warnings(&format!("{MACHINE}spotrunner.spot = true")).contains("google-preemptible"));
}

#[test]
fn pools_of_one_project_share_credentials_and_docker_machines_stay_the_default_ones() {
    let with_key = |name: &str| file("").replace("name = 'ci'", &format!("name = 'ci', credentials_file = '/{name}'"));
    let key_files = |text: &str| {
        let pools = read(text).unwrap().settings.runners.into_iter().flat_map(|runner| runner.pool);
        Vec::from_iter(pools.map(|pool| pool.shape.key_file.unwrap_or_default().display().to_string()))
    };
    let three = with_key("a") + &with_key("b") + &with_key("c").replace("builds", "other");
    assert_eq!(key_files(&three), ["/a", "/a", "/c"]);
    assert!(warnings(&three).contains("gets the credentials of new, which is in the same project: /a"));
    assert_eq!(key_files(&(with_key("a") + MACHINE)), ["", ""]);
    assert!(read(&three).unwrap().settings.files.contains(&"/c".into()));
}

#[test]
fn a_corrected_ready_command_ends_the_pause_after_failed_boots() {
    let with = |command| pool(&format!("instance_ready_command = '{command}'"));
    assert!(with("ture").boots_like(&with("ture")) && !with("ture").boots_like(&with("true")));
}

#[test]
fn a_tuned_schedule_replaces_the_policies_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("config.toml");
    let old = "max_use_count = 7\n[[runners.autoscaler.policy]]\nidle_count = 9\n[runners.spotrunner]\nspot = true";
    fs::write(&path, file(old) + MACHINE).unwrap();
    let idle = |count| Idle { count, time: Duration::from_secs(30), ..Idle::default() };
    let periods = vec!["* * 9-17 * * mon-fri *".parse().unwrap()];
    let schedule = Schedule::new(idle(1), vec![Section { periods, zone: chrono_tz::Asia::Tokyo, idle: idle(4) }]);
    let copy = Document::read(&path).unwrap().with_schedule(&[&first(&file(old))], &schedule).unwrap();
    assert!(copy.ends_with(MACHINE) && warnings(&copy).is_empty(), "{copy}");
    let Pool { policy, shape, .. } = first(&copy).pool.unwrap();
    for time in ["2027-01-13T08:59:59Z", "2027-01-13T09:00:00Z", "2027-01-16T03:00:00Z"].map(|it| it.parse().unwrap()) {
        assert_eq!(policy.schedule.at(time), schedule.at(time));
    }
    assert_eq!((policy.max_builds, shape.spot), (Some(7), true));
}

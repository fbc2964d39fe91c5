# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a restart is no outage
    interval: 1m
    input_series:
      - series: 'up{job="spotrunner", instance="a"}'
        values: 1 0 0 1 0x10
    alert_rule_test:
      - {alertname: SpotrunnerDown, eval_time: 3m}
      - alertname: SpotrunnerDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: spotrunner, instance: a, severity: critical}
            exp_annotations:
              summary: "a does not answer, and GitLab drops its running jobs after 15 silent minutes"
              action: "Run `systemctl status spotrunner` there and start it; it picks its jobs up again."

  - name: a drained manager is not broken
    interval: 1m
    input_series:
      - series: 'spotrunner_ready{job="spotrunner", instance="a"}'
        values: 0x20
      - series: 'spotrunner_draining{job="spotrunner", instance="a", pool="big"}'
        values: 1x20
      - series: 'spotrunner_draining{job="spotrunner", instance="a", pool="ci"}'
        values: 0x20
      - series: 'spotrunner_ready{job="spotrunner", instance="b"}'
        values: 0x20
      - series: 'spotrunner_draining{job="spotrunner", instance="b", pool="ci"}'
        values: 1x20
    alert_rule_test:
      - {alertname: SpotrunnerCannotWork, eval_time: 9m}
      - alertname: SpotrunnerCannotWork
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: spotrunner, instance: a, severity: critical}
            exp_annotations:
              summary: "a takes no jobs, and is not drained"
              action: "Run `spotrunner status` there, which names the cause and the fix."

  - name: a stuck delete alerts only once
    interval: 1m
    input_series:
      - series: 'spotrunner_problems{job="spotrunner", instance="a", kind="config_rejected"}'
        values: 1x20
      - series: 'spotrunner_problems{job="spotrunner", instance="a", kind="delete_stuck"}'
        values: 1x20
      - series: 'spotrunner_problems{job="spotrunner", instance="a", kind="disk"}'
        values: 0x20
    alert_rule_test:
      - {alertname: SpotrunnerHasAProblem, eval_time: 14m}
      - alertname: SpotrunnerHasAProblem
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: spotrunner, instance: a, kind: config_rejected, severity: warning}
            exp_annotations:
              summary: "a has a problem of the kind config_rejected"
              action: "Run `spotrunner status` there, which names the cause and the fix."

  - name: a boot is no long wait
    interval: 1m
    input_series:
      - series: 'spotrunner_longest_wait_seconds{job="spotrunner", instance="a", pool="ci"}'
        values: 0+60x10
    alert_rule_test:
      - {alertname: SpotrunnerJobsWaitLong, eval_time: 3m}
      - alertname: SpotrunnerJobsWaitLong
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: spotrunner, instance: a, pool: ci, severity: warning}
            exp_annotations:
              summary: "A job in ci has waited five minutes for a builder, and fails at max_wait"
              action: "Run `spotrunner jobs`, which says why each waits."

  - name: failing scripts are not ours
    interval: 1m
    input_series:
      - series: 'spotrunner_jobs_finished_total{job="spotrunner", instance="a", pool="ci", result="runner_system_failure"}'
        values: 0x30 1+1x10
      - series: 'spotrunner_jobs_finished_total{job="spotrunner", instance="a", pool="ci", result="script_failure"}'
        values: 0+5x41
    alert_rule_test:
      - {alertname: SpotrunnerSystemFailures, eval_time: 32m}
      - alertname: SpotrunnerSystemFailures
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: spotrunner, instance: a, pool: ci, result: runner_system_failure, severity: warning}
            exp_annotations:
              summary: "Jobs in ci fail through no fault of their own"
              action: "Run `spotrunner events --pool ci`. If builders are preempted, set `rerun` or add a zone."

  - name: a few preemptions are usual
    interval: 1m
    input_series:
      - series: 'spotrunner_builder_faults_total{job="spotrunner", instance="a", pool="ci", cause="preempted"}'
        values: 0x30 2+2x10
    alert_rule_test:
      - {alertname: SpotrunnerPreemptionStorm, eval_time: 33m}
      - alertname: SpotrunnerPreemptionStorm
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: spotrunner, instance: a, pool: ci, cause: preempted, severity: warning}
            exp_annotations:
              summary: "Google keeps preempting the builders of ci"
              action: "Give the pool more zones or machine types; Google preempts each kind at its own times."

  - name: a slow delete is not stuck
    interval: 1m
    input_series:
      - series: 'spotrunner_oldest_delete_seconds{job="spotrunner", instance="a", pool="ci"}'
        values: 0+60x20
    alert_rule_test:
      - {alertname: SpotrunnerDeleteStuck, eval_time: 5m}
      - alertname: SpotrunnerDeleteStuck
        eval_time: 17m
        exp_alerts:
          - exp_labels: {job: spotrunner, instance: a, pool: ci, severity: warning}
            exp_annotations:
              summary: "A builder of ci has not gone in 15 minutes, and may still be billed"
              action: "Run `spotrunner status`, which gives the gcloud command that deletes it."

  - name: a miss is no failure
    interval: 1m
    input_series:
      - series: 'spotrunner_cache_restores_total{job="spotrunner", instance="a", pool="ci", result="error"}'
        values: 0x30 1+1x10
      - series: 'spotrunner_cache_restores_total{job="spotrunner", instance="a", pool="ci", result="miss"}'
        values: 0+5x41
    alert_rule_test:
      - {alertname: SpotrunnerCacheFailing, eval_time: 32m}
      - alertname: SpotrunnerCacheFailing
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: spotrunner, instance: a, pool: ci, result: error, severity: warning}
            exp_annotations:
              summary: "Jobs in ci cannot restore their caches"
              action: "Run `spotrunner doctor`, which tries the bucket."

  - name: capacity is shared by the pools
    interval: 1m
    input_series:
      - series: 'spotrunner_jobs{job="spotrunner", instance="a", pool="ci", state="running"}'
        values: 3x40
      - series: 'spotrunner_jobs{job="spotrunner", instance="a", pool="big", state="waiting"}'
        values: 1x40
      - series: 'gitlab_runner_concurrent{job="spotrunner", instance="a"}'
        values: 4x40
      - series: 'spotrunner_jobs{job="spotrunner", instance="b", pool="ci", state="running"}'
        values: 3x40
      - series: 'gitlab_runner_concurrent{job="spotrunner", instance="b"}'
        values: 4x40
    alert_rule_test:
      - {alertname: SpotrunnerAtCapacity, eval_time: 29m}
      - alertname: SpotrunnerAtCapacity
        eval_time: 31m
        exp_alerts:
          - exp_labels: {job: spotrunner, instance: a, severity: info}
            exp_annotations:
              summary: "a has been at `concurrent` for 30 minutes, so jobs queue in GitLab"
              action: "Raise `concurrent` and `limit` in the config, or add a manager."

  - name: a short drain is meant
    interval: 1m
    input_series:
      - series: 'spotrunner_draining{job="spotrunner", instance="a", pool="ci"}'
        values: 1x400
    alert_rule_test:
      - {alertname: SpotrunnerLeftDrained, eval_time: 5h}
      - alertname: SpotrunnerLeftDrained
        eval_time: 6h1m
        exp_alerts:
          - exp_labels: {job: spotrunner, instance: a, pool: ci, severity: info}
            exp_annotations:
              summary: "ci on a has been drained for six hours"
              action: "If that was not meant to last, run `spotrunner resume`."

  - name: a full pool with a short queue is well used
    interval: 1m
    input_series:
      - series: 'spotrunner_problems{job="spotrunner", instance="a", kind="long_queue"}'
        values: 0x4 1x20
    alert_rule_test:
      - {alertname: SpotrunnerLongQueue, eval_time: 14m}
      - alertname: SpotrunnerLongQueue
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: spotrunner, instance: a, kind: long_queue, severity: warning}
            exp_annotations:
              summary: "Jobs wait long in GitLab's queue, since a is at a limit"
              action: "Run `spotrunner status` there, which names the pool and the limit to raise."

  - name: a builder that is replaced at once is no outage
    interval: 1m
    input_series:
      - series: 'spotrunner_problems{job="spotrunner", instance="a", kind="jobs_not_starting"}'
        values: 1 0x4 1x9
    alert_rule_test:
      - {alertname: SpotrunnerJobsNotStarting, eval_time: 1m}
      - alertname: SpotrunnerJobsNotStarting
        eval_time: 9m
        exp_alerts:
          - exp_labels: {job: spotrunner, instance: a, kind: jobs_not_starting, severity: critical}
            exp_annotations:
              summary: "Jobs on a keep failing before their script"
              action: "Run `spotrunner status` there, which names the pool or builder, and the cause."

  - name: a restart of GitLab is waited out
    interval: 1m
    input_series:
      - series: 'spotrunner_problems{job="spotrunner", instance="a", kind="log_undelivered"}'
        values: 1 1 1 0 1x9
    alert_rule_test:
      - {alertname: SpotrunnerUndelivered, eval_time: 3m}
      - alertname: SpotrunnerUndelivered
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: spotrunner, instance: a, kind: log_undelivered, severity: warning}
            exp_annotations:
              summary: "GitLab does not take the logs or results of a"
              action: "Run `spotrunner status` there. Check GitLab, and any proxy before it."

  - name: a short stock-out is what on_demand_limit is for
    interval: 1m
    input_series:
      - series: 'spotrunner_standard_builders{job="spotrunner", instance="a", pool="ci"}'
        values: 2x40
    alert_rule_test:
      - {alertname: SpotrunnerStandardVms, eval_time: 29m}
      - alertname: SpotrunnerStandardVms
        eval_time: 31m
        exp_alerts:
          - exp_labels: {job: spotrunner, instance: a, pool: ci, severity: info}
            exp_annotations:
              summary: "ci has paid for standard VMs in place of Spot for 30 minutes"
              action: "Give the pool more zones or machine types. `spotrunner cost` shows what they cost."

  - name: an override for an afternoon is meant
    interval: 1m
    input_series:
      - series: 'spotrunner_override_age_seconds{job="spotrunner", instance="a", pool="ci"}'
        values: 86000+60x10
    alert_rule_test:
      - {alertname: SpotrunnerOldOverride, eval_time: 5m}
      - alertname: SpotrunnerOldOverride
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: spotrunner, instance: a, pool: ci, severity: info}
            exp_annotations:
              summary: "The idle count of ci has been overridden for a day"
              action: "Put it in the config, or run `spotrunner scale ci --clear`."

  - name: one failed upload is no failing bucket
    interval: 1m
    input_series:
      - series: 'spotrunner_cache_saves_total{job="spotrunner", instance="a", pool="ci", result="error"}'
        values: 0x30 1+1x10
    alert_rule_test:
      - {alertname: SpotrunnerCacheNotSaved, eval_time: 32m}
      - alertname: SpotrunnerCacheNotSaved
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: spotrunner, instance: a, pool: ci, result: error, severity: warning}
            exp_annotations:
              summary: "Jobs in ci cannot save their caches"
              action: "Run `spotrunner status`. If the bucket is not the cause, the jobs' logs have it."

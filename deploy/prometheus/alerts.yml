# Alerts for spotrunner. They expect its scrape job to be named `spotrunner`.
groups:
  - name: spotrunner
    rules:
      - alert: SpotrunnerDown
        expr: up{job="spotrunner"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, and GitLab drops its running jobs after 15 silent minutes"
          action: "Run `systemctl status spotrunner` there and start it; it picks its jobs up again."

      - alert: SpotrunnerCannotWork
        expr: spotrunner_ready == 0 unless on (instance, job) min by (instance, job) (spotrunner_draining) == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} takes no jobs, and is not drained"
          action: "Run `spotrunner status` there, which names the cause and the fix."

      - alert: SpotrunnerHasAProblem
        expr: spotrunner_problems{kind!~"delete_stuck|long_queue|jobs_not_starting|.*_undelivered|standard_vms|old_override"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a problem of the kind {{ $labels.kind }}"
          action: "Run `spotrunner status` there, which names the cause and the fix."

      - alert: SpotrunnerJobsWaitLong
        expr: spotrunner_longest_wait_seconds > 240
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A job in {{ $labels.pool }} has waited five minutes for a builder, and fails at max_wait"
          action: "Run `spotrunner jobs`, which says why each waits."

      - alert: SpotrunnerSystemFailures
        expr: increase(spotrunner_jobs_finished_total{result="runner_system_failure"}[30m]) > 4
        labels: {severity: warning}
        annotations:
          summary: "Jobs in {{ $labels.pool }} fail through no fault of their own"
          action: "Run `spotrunner events --pool {{ $labels.pool }}`. If builders are preempted, set `rerun` or add a zone."

      - alert: SpotrunnerPreemptionStorm
        expr: increase(spotrunner_builder_faults_total{cause="preempted"}[30m]) > 9
        labels: {severity: warning}
        annotations:
          summary: "Google keeps preempting the builders of {{ $labels.pool }}"
          action: "Give the pool more zones or machine types; Google preempts each kind at its own times."

      - alert: SpotrunnerDeleteStuck
        expr: spotrunner_oldest_delete_seconds > 900
        labels: {severity: warning}
        annotations:
          summary: "A builder of {{ $labels.pool }} has not gone in 15 minutes, and may still be billed"
          action: "Run `spotrunner status`, which gives the gcloud command that deletes it."

      - alert: SpotrunnerCacheFailing
        expr: increase(spotrunner_cache_restores_total{result="error"}[30m]) > 4
        labels: {severity: warning}
        annotations:
          summary: "Jobs in {{ $labels.pool }} cannot restore their caches"
          action: "Run `spotrunner doctor`, which tries the bucket."

      - alert: SpotrunnerAtCapacity
        expr: sum by (instance, job) (spotrunner_jobs) >= on (instance, job) gitlab_runner_concurrent
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} has been at `concurrent` for 30 minutes, so jobs queue in GitLab"
          action: "Raise `concurrent` and `limit` in the config, or add a manager."

      - alert: SpotrunnerLeftDrained
        expr: spotrunner_draining == 1
        for: 6h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.pool }} on {{ $labels.instance }} has been drained for six hours"
          action: "If that was not meant to last, run `spotrunner resume`."

      - alert: SpotrunnerLongQueue
        expr: spotrunner_problems{kind="long_queue"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Jobs wait long in GitLab's queue, since {{ $labels.instance }} is at a limit"
          action: "Run `spotrunner status` there, which names the pool and the limit to raise."

      - alert: SpotrunnerJobsNotStarting
        expr: spotrunner_problems{kind="jobs_not_starting"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Jobs on {{ $labels.instance }} keep failing before their script"
          action: "Run `spotrunner status` there, which names the pool or builder, and the cause."

      - alert: SpotrunnerUndelivered
        expr: spotrunner_problems{kind=~".*_undelivered"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "GitLab does not take the logs or results of {{ $labels.instance }}"
          action: "Run `spotrunner status` there. Check GitLab, and any proxy before it."

      - alert: SpotrunnerStandardVms
        expr: spotrunner_standard_builders > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.pool }} has paid for standard VMs in place of Spot for 30 minutes"
          action: "Give the pool more zones or machine types. `spotrunner cost` shows what they cost."

      - alert: SpotrunnerOldOverride
        expr: spotrunner_override_age_seconds >= 86400
        labels: {severity: info}
        annotations:
          summary: "The idle count of {{ $labels.pool }} has been overridden for a day"
          action: "Put it in the config, or run `spotrunner scale {{ $labels.pool }} --clear`."

      - alert: SpotrunnerCacheNotSaved
        expr: increase(spotrunner_cache_saves_total{result="error"}[30m]) > 4
        labels: {severity: warning}
        annotations:
          summary: "Jobs in {{ $labels.pool }} cannot save their caches"
          action: "Run `spotrunner status`. If the bucket is not the cause, the jobs' logs have it."

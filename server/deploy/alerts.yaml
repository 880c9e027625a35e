# Prometheus rules. Scrape the servers of one store as the job `wdcp`.
groups:
  - name: wdcp-runs
    interval: 1m
    rules:
      # Each server knows only the saves that it has seen, so the latest of them counts.
      - record: wdcp:run_saved:timestamp_seconds
        expr: max by (job, run) (timestamp(wdcp_run_step_age_seconds) - wdcp_run_step_age_seconds)

      # Present for the servers that have seen a run's latest save, and whose view of it counts.
      - record: wdcp:run_seen_last
        expr: |
          timestamp(wdcp_run_step_age_seconds) - wdcp_run_step_age_seconds + 5
          >= on (job, run) group_left wdcp:run_saved:timestamp_seconds

      # A run is finished once its loop has reached its total. For a job that ends in another way,
      # and a run named NAMESPACE/JOB, this also takes the word of KubeRay or kube-state-metrics.
      # The Job that submits a RayJob only follows its log, so its success says nothing.
      - record: wdcp:run_finished
        expr: |
          max by (run) (
            wdcp_run_finished > 0 and wdcp:run_seen_last
            or label_join(
              kuberay_job_deployment_status{deployment_status="Complete"},
              "run", "/", "namespace", "name"
            )
            or label_join(
              kube_job_status_succeeded > 0
                unless on (namespace, job_name) kube_job_owner{owner_kind="RayJob"},
              "run", "/", "namespace", "job_name"
            )
          )

      # The ranges outlast a server that has gone and a Job that has been deleted. Six hours after
      # its last save, a run counts as abandoned. Raise 30 minutes for runs that save less often.
      - alert: WdcpRunStoppedSaving
        expr: |
          time() - max_over_time(wdcp:run_saved:timestamp_seconds[6h]) > 30 * 60 < 6 * 3600
          unless on (run) (
            max by (run) (max_over_time(timestamp(wdcp:run_finished)[6h:1m]))
            > on (run) max by (run) (max_over_time(wdcp:run_saved:timestamp_seconds[6h]))
          )
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} has saved nothing for {{ $value | humanizeDuration }}."

      - alert: WdcpRunDiverged
        expr: max by (job, run) (wdcp_run_diverged > 0 and wdcp:run_seen_last)
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} holds NaN or infinity. `wdcp list` names the step to go back to."

  - name: wdcp-servers
    interval: 1m
    rules:
      - alert: WdcpServerDown
        expr: up{job="wdcp"} == 0 or absent(up{job="wdcp"})
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: A wdcp server is down. By default, trainers give up after five minutes.

      - alert: WdcpServerRestarting
        expr: changes(process_start_time_seconds{job="wdcp"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: A wdcp server keeps restarting. Check its memory limit against --memory.

      # One of these can end a job. A counter appears with its first error, which is no increase.
      - alert: WdcpCallsFailing
        expr: |
          sum by (job, instance, outcome) (
            increase(wdcp_calls_total{outcome=~"StorageError|DamagedError|LimitError"}[15m]) > 0
            or wdcp_calls_total{outcome=~"StorageError|DamagedError|LimitError"}
              unless last_over_time(wdcp_calls_total[1h] offset 15m)
          )
        labels: {severity: warning}
        annotations:
          summary: "Calls have ended in {{ $labels.outcome }}. The server's log names the runs."

      - alert: WdcpCallsRefused
        expr: |
          sum by (job, instance, outcome) (
            rate(wdcp_calls_total{outcome=~"UnavailableError|UnauthenticatedError|AccessError"}[5m])
          ) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Calls keep ending in {{ $labels.outcome }}. The server's log says why."

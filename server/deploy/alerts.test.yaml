# promtool test rules server/deploy/alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - name: a run that stops alerts once for all servers, and not for ever
    interval: 1m
    input_series:
      - series: wdcp_run_step_age_seconds{job="wdcp", instance="a", run="team/gpt"}
        values: 0x10 60+60x400
      - series: wdcp_run_step_age_seconds{job="wdcp", instance="b", run="team/gpt"}
        values: 0+60x410
    alert_rule_test:
      - {alertname: WdcpRunStoppedSaving, eval_time: 40m}
      - &stopped
        alertname: WdcpRunStoppedSaving
        eval_time: 50m
        exp_alerts:
          - exp_labels: {job: wdcp, run: team/gpt, severity: warning}
            exp_annotations: {summary: team/gpt has saved nothing for 40m 0s.}
      - {alertname: WdcpRunStoppedSaving, eval_time: 6h15m}

  - name: a server that is behind raises nothing, even while the other restarts
    interval: 1m
    input_series:
      - series: wdcp_run_step_age_seconds{job="wdcp", instance="a", run="team/gpt"}
        values: 0x40 stale _x9 0x20
      - series: wdcp_run_step_age_seconds{job="wdcp", instance="b", run="team/gpt"}
        values: 0+60x70
    alert_rule_test:
      - {alertname: WdcpRunStoppedSaving, eval_time: 39m}
      - {alertname: WdcpRunStoppedSaving, eval_time: 49m}

  - name: the alert outlasts the only server
    interval: 1m
    input_series:
      - series: wdcp_run_step_age_seconds{job="wdcp", instance="a", run="team/gpt"}
        values: 0x10 stale
    alert_rule_test: [*stopped]

  - name: an old run that a new server finds raises nothing
    interval: 1m
    input_series:
      - series: wdcp_run_step_age_seconds{job="wdcp", instance="a", run="team/old"}
        values: 86400+60x20
    alert_rule_test:
      - {alertname: WdcpRunStoppedSaving, eval_time: 10m}

  - name: a finished run raises nothing, unless it has trained on through another server
    interval: 1m
    input_series:
      - series: wdcp_run_step_age_seconds{job="wdcp", instance="a", run="team/done"}
        values: 0x10 60+60x50
      - series: wdcp_run_finished{job="wdcp", instance="a", run="team/done"}
        values: 0x9 1x51
      - series: wdcp_run_step_age_seconds{job="wdcp", instance="a", run="team/gpt"}
        values: 0x10 60+60x50
      - series: wdcp_run_finished{job="wdcp", instance="a", run="team/gpt"}
        values: 0x61
      - series: wdcp_run_step_age_seconds{job="wdcp", instance="b", run="team/gpt"}
        values: 600+60x61
      - series: wdcp_run_finished{job="wdcp", instance="b", run="team/gpt"}
        values: 1x61
    alert_rule_test: [*stopped]

  - name: a diverged run alerts until any server sees a later, finite save
    interval: 1m
    input_series:
      - series: wdcp_run_step_age_seconds{job="wdcp", instance="a", run="team/gpt"}
        values: 0x10 60+60x10
      - series: wdcp_run_diverged{job="wdcp", instance="a", run="team/gpt"}
        values: 0x4 1x16
      - series: wdcp_run_step_age_seconds{job="wdcp", instance="b", run="team/gpt"}
        values: _x15 0x5
      - series: wdcp_run_diverged{job="wdcp", instance="b", run="team/gpt"}
        values: _x15 0x5
    alert_rule_test:
      - {alertname: WdcpRunDiverged, eval_time: 3m}
      - alertname: WdcpRunDiverged
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: wdcp, run: team/gpt, severity: critical}
            exp_annotations:
              summary: team/gpt holds NaN or infinity. `wdcp list` names the step to go back to.
      - {alertname: WdcpRunDiverged, eval_time: 18m}

  - name: a Job that succeeded raises nothing, even once deleted, and one that failed does
    interval: 1m
    input_series:
      - series: wdcp_run_step_age_seconds{job="wdcp", instance="a", run="team/done"}
        values: 0x10 60+60x50
      - series: kube_job_status_succeeded{namespace="team", job_name="done"}
        values: 0x11 1x3 stale
      - series: wdcp_run_step_age_seconds{job="wdcp", instance="a", run="team/gpt"}
        values: 0x10 60+60x50
      - series: kube_job_status_succeeded{namespace="team", job_name="gpt"}
        values: 0x60
    alert_rule_test: [*stopped]

  - name: a RayJob that is complete raises nothing, and one that failed does, whatever its submitter
    interval: 1m
    input_series:
      - series: wdcp_run_step_age_seconds{job="wdcp", instance="a", run="team/done"}
        values: 0x10 60+60x50
      - series: kuberay_job_deployment_status{namespace="team", name="done", deployment_status="Complete"}
        values: _x11 1x50
      - series: wdcp_run_step_age_seconds{job="wdcp", instance="a", run="team/gpt"}
        values: 0x10 60+60x50
      - series: kuberay_job_deployment_status{namespace="team", name="gpt", deployment_status="Failed"}
        values: _x11 1x50
      - series: kube_job_status_succeeded{namespace="team", job_name="gpt"}
        values: 0x11 1x50
      - series: kube_job_owner{namespace="team", job_name="gpt", owner_kind="RayJob"}
        values: 1x60
    alert_rule_test: [*stopped]

  - name: a finished run that goes on is watched again
    interval: 1m
    input_series:
      - series: wdcp_run_step_age_seconds{job="wdcp", instance="a", run="team/gpt"}
        values: 0x10 60+60x50
      - series: kube_job_status_succeeded{namespace="team", job_name="gpt"}
        values: 1x3 0x56
    alert_rule_test: [*stopped]

  - name: a short restart is not an outage, but a long one is, and so is no server at all
    interval: 1m
    input_series:
      - series: up{job="wdcp", instance="a"}
        values: 1 0 0 1 0x5 stale
    alert_rule_test:
      - {alertname: WdcpServerDown, eval_time: 2m}
      - alertname: WdcpServerDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: wdcp, instance: a, severity: critical}
            exp_annotations: &down
              summary: A wdcp server is down. By default, trainers give up after five minutes.
      - alertname: WdcpServerDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: wdcp, severity: critical}
            exp_annotations: *down

  - name: three restarts
    interval: 1m
    input_series:
      - series: process_start_time_seconds{job="wdcp", instance="a"}
        values: 0x4 300x4 600x4 900x4
    alert_rule_test:
      - {alertname: WdcpServerRestarting, eval_time: 14m}
      - alertname: WdcpServerRestarting
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: wdcp, instance: a, severity: warning}
            exp_annotations:
              summary: A wdcp server keeps restarting. Check its memory limit against --memory.

  - name: the first failure counts, and so does a later one
    interval: 1m
    input_series:
      - series: wdcp_calls_total{job="wdcp", instance="a", rpc="Upload", outcome="ok"}
        values: 0+60x50
      - series: wdcp_calls_total{job="wdcp", instance="a", rpc="Upload", outcome="LimitError"}
        values: _x5 1x34 2x10
    alert_rule_test:
      - {alertname: WdcpCallsFailing, eval_time: 4m}
      - alertname: WdcpCallsFailing
        eval_time: 6m
        exp_alerts: &failing
          - exp_labels: {job: wdcp, instance: a, outcome: LimitError, severity: warning}
            exp_annotations:
              summary: Calls have ended in LimitError. The server's log names the runs.
      - {alertname: WdcpCallsFailing, eval_time: 30m}
      - {alertname: WdcpCallsFailing, eval_time: 42m, exp_alerts: *failing}

  - name: lasting refusals count, and a burst does not
    interval: 1m
    input_series:
      - series: wdcp_calls_total{job="wdcp", instance="a", rpc="Upload", outcome="UnavailableError"}
        values: 1+5x20
      - series: wdcp_calls_total{job="wdcp", instance="a", rpc="Head", outcome="AccessError"}
        values: 1x10 50x10
    alert_rule_test:
      - alertname: WdcpCallsRefused
        eval_time: 13m
        exp_alerts:
          - exp_labels: {job: wdcp, instance: a, outcome: UnavailableError, severity: warning}
            exp_annotations:
              summary: Calls keep ending in UnavailableError. The server's log says why.

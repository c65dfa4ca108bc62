# Prometheus alert rules. For the Prometheus Operator, put `groups` under a PrometheusRule's `spec`.
groups:
  - name: gpu-spawner
    rules:
      - alert: GPUQueueNotRunning
        expr: gpu_spawner_queue_running == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Neither a working dispatcher nor Kueue serves this hub, so no GPU server can start.
          description: Run `gpu-spawner doctor`, and read the dispatcher's log, or Kueue's.
      - alert: GPUDispatcherNotDeciding
        # No `for`: the value is a duration already, and a dispatcher that restarts misses scrapes.
        expr: gpu_spawner_pass_overdue_seconds > 60
        labels: {severity: critical}
        annotations:
          summary: A pass has been due for a minute and none has finished, so the line is not moving.
          description: Run `gpu-spawner doctor`. If it finds no fault, see whether the API server is slow.
      - alert: GPUDispatcherErrors
        expr: sum by (scope) (increase(gpu_spawner_dispatcher_errors_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The dispatcher has met a bug, in a pass or with one workload.
          description: Its log has the traceback. Please report it.
      - alert: GPUClusterUnreadable
        expr: gpu_spawner_cluster_readable == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Capacity or quota cannot be read.
          description: Run `gpu-spawner doctor` with the same credentials.
      - alert: GPUWaitsAreLong
        expr: >-
          histogram_quantile(0.9, sum by (le) (rate(gpu_spawner_server_wait_seconds_bucket[6h])))
          > 3600
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: One server in ten waits more than an hour.
          description: See who holds the GPUs with `gpu-spawner status`, and consider time or idle limits.
      - alert: GPUWorkWaitingTooLong
        expr: max(gpu_spawner_longest_wait_seconds) > 21600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Some work has been in the line for over six hours, and is still waiting.
          description: Find it with `gpu-spawner status`, then run `gpu-spawner explain`.
      - alert: GPUWorkCanNeverRun
        expr: >-
          max by (outcome)
          (gpu_spawner_line_length{outcome=~"over-quota|never-fits|no-gpus|invalid"}) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: An AppWrapper is waiting for something that will not happen.
          description: Find it with `kubectl get appwrappers -A`, then run `gpu-spawner explain`.
      - alert: GPUBudgetNearlySpent
        expr: max by (budget, team) (gpu_spawner_budget_used_ratio) >= 0.8
        labels: {severity: info}
        annotations:
          summary: A team, or one of its users, has used 80% of a budget of GPU-hours.
          description: See it with `gpu-spawner budget {{ $labels.budget }}`, which can also top it up.
      - alert: GPUScaleUpFailing
        expr: sum by (pool) (increase(gpu_spawner_scale_up_failures_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A pool was asked for a node, and none came.
          description: Look at the pool's Events, its Machines and the cloud's own quota.

# Prometheus alert rules. For the Prometheus Operator, put `groups` under a PrometheusRule's `spec`.
groups:
  - name: gpu-spawner
    rules:
      - alert: GPUQueueNotRunning
        expr: gpu_spawner_queue_running == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No dispatcher serves this hub, so no GPU server can start.
          description: Run `gpu-spawner doctor`, and read the dispatcher's log.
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
      - alert: GPUWorkCanNeverRun
        expr: >-
          max by (outcome)
          (gpu_spawner_line_length{outcome=~"over-quota|never-fits|no-gpus|invalid"}) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: An AppWrapper is waiting for something that will not happen.
          description: Find it with `kubectl get appwrappers -A`, then run `gpu-spawner explain`.
      - alert: GPUScaleUpFailing
        expr: sum by (pool) (increase(gpu_spawner_scale_up_failures_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A pool was asked for a node, and none came.
          description: Look at the pool's Events, its Machines and the cloud's own quota.

# The thresholds are a start: set them from the latency that your callers need.
groups:
  - name: pjrt_async
    rules:
      - alert: ServiceDown
        expr: up{job="embeddings"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"

      - alert: JobsFailing
        expr: sum by (executable) (rate(pjrt_async_jobs_total{outcome="failed"}[5m])) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Jobs of {{ $labels.executable }} fail on the device"

      # XLA cannot stop a launch, and its device stays taken: restart the process.
      - alert: LaunchStuck
        expr: pjrt_async_longest_launch_seconds > 60
        labels: {severity: critical}
        annotations:
          summary: "A launch of {{ $labels.executable }} on {{ $labels.instance }} has run for {{ $value | humanizeDuration }}"

      - alert: JobsShed
        expr: |
          sum by (executable) (rate(pjrt_async_jobs_total{outcome=~"rejected|expired"}[5m]))
            / sum by (executable) (rate(pjrt_async_jobs_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.executable }} rejects or times out {{ $value | humanizePercentage }} of its jobs"

      - alert: QueueSlow
        expr: |
          histogram_quantile(0.99,
            sum by (executable, le) (rate(pjrt_async_queue_seconds_bucket[5m]))) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "1% of the jobs of {{ $labels.executable }} wait over {{ $value | humanizeDuration }} for a device"

      - alert: EventLoopSlow
        expr: |
          histogram_quantile(0.95,
            sum by (instance, loop, le) (rate(pjrt_async_event_loop_lag_seconds_bucket[5m]))) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The event loop in {{ $labels.loop }} of {{ $labels.instance }} is over {{ $value | humanizeDuration }} late for 5% of the time"

      # Jobs wait for memory although their device has a free slot.
      - alert: MemoryNearLimit
        expr: pjrt_async_device_memory_reserved_bytes / pjrt_async_device_memory_limit_bytes > 0.9
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Launches on device {{ $labels.device }} of {{ $labels.instance }} hold {{ $value | humanizePercentage }} of memory_limit"

      # The next allocation may fail, or on a CPU get the process killed.
      - alert: MemoryNearlyFull
        expr: pjrt_async_device_memory_used_bytes / pjrt_async_device_memory_capacity_bytes > 0.9
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The memory of device {{ $labels.device }} of {{ $labels.instance }} is {{ $value | humanizePercentage }} full"

      - alert: DeviceSaturated
        expr: rate(pjrt_async_device_busy_seconds_total[5m]) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Device {{ $labels.device }} of {{ $labels.instance }} is busy {{ $value | humanizePercentage }} of the time"

---
# Add this to the prometheus.yml of any Prometheus. Keep only one of the two kinds of target.
scrape_configs:
  - job_name: gpunode
    static_configs:
      - targets: [gpu-1.example.org:9400]
    # playbooks/targets.yml writes this file from the inventory.
    file_sd_configs:
      - files: [/etc/prometheus/gpunode-targets.json]

---
# Add this to the prometheus.yml of a Prometheus that runs in the cluster.
# Its ServiceAccount must be allowed to list and watch Nodes.
scrape_configs:
  - job_name: gpunode
    kubernetes_sd_configs:
      - role: node
    relabel_configs:
      # The agent sets these labels from the PCI bus, so they stay while a driver is down.
      - action: keep
        source_labels:
          - __meta_kubernetes_node_label_feature_node_kubernetes_io_pci_10de_present
          - __meta_kubernetes_node_label_feature_node_kubernetes_io_pci_1002_present
        regex: .*true.*
      - source_labels: [__address__]
        regex: (.+):[0-9]+
        replacement: ${1}:9400
        target_label: __address__
    # When dcgm-exporter is scraped as a pod, its pod labels get these names.
    # Leave this out if none of your queries uses them.
    metric_relabel_configs:
      - action: labelmap
        regex: (namespace|pod|container)
        replacement: exported_${1}

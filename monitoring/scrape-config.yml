---
# The same job as scrape-kubernetes.yml, for the Prometheus Operator.
# Add the labels by which your Prometheus selects its ScrapeConfigs.
apiVersion: monitoring.coreos.com/v1alpha1
kind: ScrapeConfig
metadata:
  name: gpunode
spec:
  kubernetesSDConfigs:
    - role: Node
  relabelings:
    - action: keep
      sourceLabels:
        - __meta_kubernetes_node_label_feature_node_kubernetes_io_pci_10de_present
        - __meta_kubernetes_node_label_feature_node_kubernetes_io_pci_1002_present
      regex: .*true.*
    - sourceLabels: [__address__]
      regex: (.+):[0-9]+
      replacement: ${1}:9400
      targetLabel: __address__
    - replacement: gpunode
      targetLabel: job
  metricRelabelings:
    - action: labelmap
      regex: (namespace|pod|container)
      replacement: exported_${1}

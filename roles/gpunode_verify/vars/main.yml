---
__gpunode_verify_status: "{{ (__gpunode_verify_query.stdout or '{}') | from_json }}"
__gpunode_verify_resources: "{{ __gpunode_verify_status.resources | default([]) }}"
__gpunode_verify_node_agrees: >-
  {{ __gpunode_verify_resources | map(attribute='healthy') | list
     == __gpunode_verify_resources | map(attribute='node_allocatable') | list }}
__gpunode_verify_cluster_agrees: >-
  {{ __gpunode_verify_resources | map(attribute='kubelet_connected') is all
     and (__gpunode_verify_node_agrees | bool or not __gpunode_verify_status.node.enabled) }}

---
galaxy_info:
  author: gpunode maintainers
  description: Check that kubelet, the Node and the metrics show what the agent advertises
  license: Apache-2.0
  min_ansible_version: "2.17"
dependencies:
  - role: gpunode_common

---
galaxy_info:
  author: gpunode maintainers
  description: Configure kubelet's container runtime for GPU containers
  license: Apache-2.0
  min_ansible_version: "2.17"
dependencies:
  - role: gpunode_common

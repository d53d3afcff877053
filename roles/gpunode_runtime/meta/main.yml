---
galaxy_info:
  author: gpunode maintainers
  description: Let the runtime that kubelet uses give GPUs to containers
  license: Apache-2.0
  min_ansible_version: "2.17"
dependencies:
  - role: gpunode_common

---
galaxy_info:
  author: gpunode maintainers
  description: Lock, cordon, drain, verify and uncordon each node around a job
  license: Apache-2.0
  min_ansible_version: "2.17"
dependencies:
  - role: gpunode_common

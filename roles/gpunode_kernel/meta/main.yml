---
galaxy_info:
  author: gpunode maintainers
  description: Load kernel modules and raise limits, now and at boot
  license: Apache-2.0
  min_ansible_version: "2.17"
dependencies:
  - role: gpunode_common

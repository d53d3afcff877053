---
galaxy_info:
  author: gpunode maintainers
  description: Partition the GPUs by a MIG layout in mig-parted's format
  license: Apache-2.0
  min_ansible_version: "2.17"
dependencies:
  - role: gpunode_common

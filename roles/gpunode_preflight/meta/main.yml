---
galaxy_info:
  author: gpunode maintainers
  description: Examine the host, and refuse an unfit one before anything is changed
  license: Apache-2.0
  min_ansible_version: "2.17"
dependencies:
  - role: gpunode_common

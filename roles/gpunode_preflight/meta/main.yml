---
galaxy_info:
  author: gpunode maintainers
  description: Check the host, and stop before any change if installing would do harm
  license: Apache-2.0
  min_ansible_version: "2.17"
dependencies:
  - role: gpunode_common

---
galaxy_info:
  author: gpunode maintainers
  description: Migrate a node from another device plugin, or roll it back
  license: Apache-2.0
  min_ansible_version: "2.17"
dependencies:
  - role: gpunode_common

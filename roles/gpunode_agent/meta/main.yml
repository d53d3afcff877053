---
galaxy_info:
  author: gpunode maintainers
  description: Install, configure and start the agent
  license: Apache-2.0
  min_ansible_version: "2.17"
dependencies:
  - role: gpunode_common

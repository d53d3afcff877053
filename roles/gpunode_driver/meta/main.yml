---
galaxy_info:
  author: gpunode maintainers
  description: Check the GPU driver, or install a pinned one
  license: Apache-2.0
  min_ansible_version: "2.17"
dependencies:
  - role: gpunode_common

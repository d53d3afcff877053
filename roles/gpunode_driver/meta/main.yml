---
galaxy_info:
  author: gpunode maintainers
  description: Check the GPU driver through the agent, changing nothing
  license: Apache-2.0
  min_ansible_version: "2.17"
dependencies: []

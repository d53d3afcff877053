---
galaxy_info:
  author: gpunode maintainers
  description: Refuse an unsupported host, and run gpunode's commands for the other roles
  license: Apache-2.0
  min_ansible_version: "2.17"
dependencies: []

---
galaxy_info:
  author: gpunode maintainers
  description: Refuse an unsupported host before anything is changed
  license: Apache-2.0
  min_ansible_version: "2.17"
dependencies: []

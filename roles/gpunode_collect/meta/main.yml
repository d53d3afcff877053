---
galaxy_info:
  author: gpunode maintainers
  description: Collect each host's support bundle, and write one report of the fleet
  license: Apache-2.0
  min_ansible_version: "2.17"
dependencies: []

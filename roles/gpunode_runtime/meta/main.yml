---
galaxy_info:
  author: gpunode maintainers
  description: Have containerd running with its CRI plugin, and never restart it
  license: Apache-2.0
  min_ansible_version: "2.17"
dependencies: []

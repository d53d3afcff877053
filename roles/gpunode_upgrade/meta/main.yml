---
galaxy_info:
  author: gpunode maintainers
  description: Upgrade the GPU driver or the kernel, with a drain and a reboot
  license: Apache-2.0
  min_ansible_version: "2.17"
dependencies:
  - role: gpunode_common

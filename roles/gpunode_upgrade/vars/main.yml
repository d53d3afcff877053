---
__gpunode_upgrade_has_driver: "{{ [gpunode_driver_version | default(''), gpunode_driver_amd_packages | default([])] is any }}"
__gpunode_upgrade_reports: >-
  {{ [__gpunode_upgrade_kernel.report]
     + ([gpunode_driver_installation.report] if __gpunode_upgrade_has_driver | bool else []) }}

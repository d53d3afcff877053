---
- name: Load modules and raise limits
  gpunode_command:
    command: [kernel, configure]
    mode: change
    options:
      no-usual-modules: true
      module: "{{ gpunode_kernel_modules }}"
      peermem: "{{ gpunode_kernel_peermem | bool }}"
      inotify-instances: "{{ gpunode_kernel_inotify_instances }}"
      inotify-watches: "{{ gpunode_kernel_inotify_watches }}"
      open-files: "{{ gpunode_kernel_open_files }}"
      open-files-hard: "{{ gpunode_kernel_open_files_hard }}"
      unit: "{{ gpunode_runtime_service | default('') }}"

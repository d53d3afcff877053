---
- name: Load modules and raise limits
  ansible.builtin.import_role:
    name: gpunode_common
    tasks_from: change
  vars:
    __gpunode_common_purpose: load modules and raise limits
    __gpunode_common_arguments: >-
      {{ ['kernel', 'configure', '--no-usual-modules',
          '--inotify-instances', gpunode_kernel_inotify_instances,
          '--inotify-watches', gpunode_kernel_inotify_watches,
          '--open-files', gpunode_kernel_open_files,
          '--open-files-hard', gpunode_kernel_open_files_hard]
         + ['--module'] | product(gpunode_kernel_modules) | flatten
         + (['--peermem'] if gpunode_kernel_peermem | bool else [])
         + (['--unit', gpunode_runtime_service] if gpunode_runtime_service | default('') else []) }}

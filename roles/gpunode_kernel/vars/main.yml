---
__gpunode_kernel_sysctl_file: /etc/sysctl.d/90-gpunode.conf
__gpunode_kernel_read_limits:
  - cat
  - /proc/sys/fs/inotify/max_user_instances
  - /proc/sys/fs/inotify/max_user_watches
__gpunode_kernel_live: "{{ __gpunode_kernel_before.stdout_lines | map('int') | list }}"
__gpunode_kernel_wanted:
  - "{{ [__gpunode_kernel_live[0], gpunode_kernel_inotify_instances | int] | max }}"
  - "{{ [__gpunode_kernel_live[1], gpunode_kernel_inotify_watches | int] | max }}"

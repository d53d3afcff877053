---
- name: Have containerd running, now and at boot
  ansible.builtin.systemd_service:
    name: "{{ gpunode_runtime_service }}"
    enabled: true
    state: started

- name: List containerd's plugins
  ansible.builtin.command:
    argv: [ctr, --address, "{{ gpunode_runtime_socket }}", --timeout, 30s, plugins, list]
  register: __gpunode_runtime_plugins
  changed_when: false

# containerd starts happily with CRI disabled or broken.
- name: Require the CRI plugin
  ansible.builtin.assert:
    that: __gpunode_runtime_plugins.stdout is search('grpc\.v1 +cri +\S+ +ok')
    fail_msg: >-
      containerd runs, but its CRI plugin does not, so kubelet cannot use it. Look for "cri" under
      disabled_plugins in /etc/containerd/config.toml, and read `journalctl -u containerd`.
      If kubelet uses another runtime, set gpunode_runtime_service to "none".
    quiet: true
  when: not ansible_check_mode

- name: Read containerd's effective configuration
  ansible.builtin.command:
    argv: [containerd, config, dump]
  register: __gpunode_runtime_config
  changed_when: false
  check_mode: false

- name: Say that pods get no driver libraries
  ansible.builtin.debug:
    msg: >-
      containerd has no NVIDIA runtime. Pods get their GPUs' device nodes, but not libcuda or
      nvidia-smi, which the NVIDIA container toolkit mounts.
  when: "'nvidia-container-runtime' not in __gpunode_runtime_config.stdout"

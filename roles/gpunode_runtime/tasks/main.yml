---
- name: Look for containerd's unit
  ansible.builtin.command:  # noqa: command-instead-of-module (the module fails on a missing unit)
    argv: [systemctl, show, --property=LoadState, --value, --, "{{ gpunode_runtime_service }}"]
  register: __gpunode_runtime_unit
  changed_when: false
  check_mode: false

- name: Set up containerd
  ansible.builtin.include_tasks: containerd.yml
  when: __gpunode_runtime_unit.stdout == 'loaded'

- name: Say that the runtime was not checked
  ansible.builtin.debug:
    msg: >-
      {{ gpunode_runtime_service }} is {{ __gpunode_runtime_unit.stdout }}, so the container
      runtime was left alone. That is expected with k3s, RKE2, k0s, MicroK8s and CRI-O.
  when: __gpunode_runtime_unit.stdout != 'loaded'

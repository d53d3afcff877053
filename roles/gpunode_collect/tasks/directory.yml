---
- name: Create the directory {{ __gpunode_collect_directory }}
  ansible.builtin.command:
    argv: [mkdir, -p, -m, "0700", "{{ __gpunode_collect_directory }}"]
    creates: "{{ __gpunode_collect_directory }}"

---
# A RuntimeClass that exists is left as it is, since k3s and gpu-operator bring their own.
- name: Create the RuntimeClass unless the cluster has it
  ansible.builtin.command:
    argv: >-
      {{ __gpunode_verify_kubectl + ['create', '--filename=-']
         + (['--dry-run=server'] if ansible_check_mode else []) }}
    stdin: "{{ __gpunode_verify_runtime_class | to_json }}"
  register: __gpunode_verify_creation
  changed_when: __gpunode_verify_creation.rc == 0
  failed_when: __gpunode_verify_creation.rc != 0 and 'AlreadyExists' not in __gpunode_verify_creation.stderr
  check_mode: false
  delegate_to: localhost
  become: false
  when: gpunode_verify_runtime_class | length > 0

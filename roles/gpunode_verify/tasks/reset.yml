---
- name: Delete the RuntimeClass that this role created, once every GPU node has been reset
  ansible.builtin.command:
    argv: >-
      {{ __gpunode_verify_kubectl + ['delete', 'runtimeclasses', '--output=name',
                                     '--selector=app.kubernetes.io/managed-by=gpunode']
         + (['--dry-run=server'] if ansible_check_mode else []) }}
  register: __gpunode_verify_deletion
  changed_when: __gpunode_verify_deletion.stdout is match('runtimeclass')
  check_mode: false
  delegate_to: localhost
  become: false
  when:
    - gpunode_common_kubeconfig | length > 0
    - groups.gpu_nodes | difference(ansible_play_hosts) | length == 0
    - inventory_hostname == ansible_play_hosts | last

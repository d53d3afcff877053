---
# Sets __gpunode_common_diagnosis: what `gpunode doctor` says of the host, given the inventory.
- name: List the cluster's DaemonSets
  ansible.builtin.command:
    argv: "{{ __gpunode_common_kubectl + ['get', 'daemonsets', '--all-namespaces', '--output=json'] }}"
  register: __gpunode_common_daemonsets
  changed_when: false
  failed_when: false  # A cluster that is down must not keep a host from being looked at.
  check_mode: false
  delegate_to: localhost
  become: false
  when: gpunode_common_kubeconfig | length > 0

- name: Say that the DaemonSets are not checked
  ansible.builtin.debug:
    msg: "{{ __gpunode_common_daemonsets.stderr | default('') or __gpunode_common_daemonsets.msg }}"
  when: __gpunode_common_daemonsets.rc | default(0) != 0

- name: Run the doctor
  ansible.builtin.import_tasks: command.yml
  vars:
    __gpunode_common_title: Examine the host
    __gpunode_common_has_daemonsets: "{{ __gpunode_common_daemonsets.rc | default(1) == 0 }}"
    __gpunode_common_minimum: "{{ gpunode_driver_minimum_version | default('') | string }}"
    __gpunode_common_arguments: >-
      {{ ['doctor', '--timeout', gpunode_driver_timeout | default(150),
          '--expected-gpus', gpunode_driver_expected_gpus | default(1)]
         + (['--minimum-driver', __gpunode_common_minimum] if __gpunode_common_minimum else [])
         + (['--config', 'gpunode_agent_config'] if gpunode_agent_config is defined else [])
         + (['--daemonsets', 'daemonsets'] if __gpunode_common_has_daemonsets else []) }}
    __gpunode_common_files:
      gpunode_agent_config: "{{ gpunode_agent_config | default({}) | to_nice_yaml | b64encode }}"
      daemonsets: "{{ {'items': __gpunode_common_selectors} | to_json | b64encode }}"

- name: Keep the diagnosis
  ansible.builtin.set_fact:
    __gpunode_common_diagnosis: "{{ __gpunode_common_report }}"

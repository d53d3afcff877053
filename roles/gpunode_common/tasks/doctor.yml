---
# Sets gpunode_common_diagnosis to what `gpunode doctor` reports, given the inventory's settings.
- name: List the cluster's DaemonSets
  ansible.builtin.command:
    argv: "{{ gpunode_common_on_controller + ['fleet', 'daemonsets'] + gpunode_common_cluster_options }}"
    expand_argument_vars: false
  register: __gpunode_common_daemonsets
  changed_when: false
  failed_when: false  # A cluster that is down must not keep a host from being checked.
  check_mode: false
  delegate_to: localhost
  become: false
  when: gpunode_common_kubeconfig | length > 0

- name: Say why the DaemonSets are not checked
  ansible.builtin.debug:
    msg: "{{ __gpunode_common_daemonsets.stderr | default('') or __gpunode_common_daemonsets.msg }}"
  when: __gpunode_common_daemonsets.rc | default(0) != 0

- name: Run the doctor
  gpunode_command:
    command: [doctor]
    options:
      timeout: "{{ gpunode_driver_timeout | default(150) }}"
      expected-gpus: "{{ gpunode_driver_expected_gpus | default(1) }}"
      minimum-driver: "{{ gpunode_driver_minimum_version | default('') | string }}"
      config: "{{ 'gpunode_agent_config' if gpunode_agent_config is defined else '' }}"
      daemonsets: "{{ 'daemonsets' if __gpunode_common_daemonsets.rc | default(1) == 0 else '' }}"
    files:
      gpunode_agent_config: "{{ gpunode_agent_config | default({}) | to_nice_yaml }}"
      daemonsets: "{{ __gpunode_common_daemonsets.stdout | default('') | string }}"
  register: __gpunode_common_doctor

- name: Record the doctor's report
  ansible.builtin.set_fact:
    gpunode_common_diagnosis: "{{ __gpunode_common_doctor.report }}"

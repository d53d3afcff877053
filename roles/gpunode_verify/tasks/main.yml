---
- name: Require a kubeconfig for a RuntimeClass or a test pod
  ansible.builtin.assert:
    that: gpunode_common_kubeconfig | length > 0
    fail_msg: A RuntimeClass or a test pod needs gpunode_common_kubeconfig, a file on the controller.
    quiet: true
  when: gpunode_verify_runtime_class | length > 0 or gpunode_verify_pod_image | length > 0

- name: Create the RuntimeClass
  ansible.builtin.import_tasks: runtime_class.yml

- name: Check whether the agent is installed, which check mode does not ensure
  ansible.builtin.command:
    argv: [test, -x, /usr/bin/gpunode]
  register: __gpunode_verify_agent
  changed_when: false
  failed_when: false
  check_mode: false
  when: ansible_check_mode

- name: Wait until kubelet and the Node show what the agent advertises, and scrape the metrics
  gpunode_command:
    command: [node, verify]
    options:
      expected-gpus: "{{ gpunode_driver_expected_gpus | default(1) }}"
      no-cluster: "{{ not gpunode_verify_cluster | bool }}"
      timeout: "{{ 0 if ansible_check_mode else gpunode_verify_timeout }}"
  register: __gpunode_verify_node
  when: not __gpunode_verify_is_too_early | bool

- name: Show the node's status, or why it was not verified
  ansible.builtin.debug:
    msg: >-
      {{ __gpunode_verify_node.report.summary if __gpunode_verify_node is not skipped
         else 'The host needs a reboot. Run verify.yml after that.' if gpunode_driver_reboot_required | default(false)
         else 'The host has no agent yet. Run verify.yml once it has.' }}

- name: Run the test pods
  ansible.builtin.import_tasks: pods.yml
  vars:
    gpunode_verify_status: "{{ __gpunode_verify_node.report | default({}) }}"

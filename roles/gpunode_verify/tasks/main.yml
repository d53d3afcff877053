---
- name: Require a way to the cluster
  ansible.builtin.assert:
    that: gpunode_common_kubeconfig | length > 0
    fail_msg: A RuntimeClass or a test pod needs gpunode_common_kubeconfig, a file on the controller.
    quiet: true
  when: gpunode_verify_runtime_class | length > 0 or gpunode_verify_pod_image | length > 0

- name: Provide the RuntimeClass
  ansible.builtin.include_tasks: runtime_class.yml
  when: gpunode_verify_runtime_class | length > 0

- name: Look for the agent, which a preview may not have installed
  ansible.builtin.command:
    argv: [test, -x, /usr/bin/gpunode]
  register: __gpunode_verify_agent
  changed_when: false
  failed_when: false
  check_mode: false
  when: ansible_check_mode

- name: Say why the node is not verified
  ansible.builtin.debug:
    msg: >-
      {{ 'It awaits its reboot' if gpunode_driver_reboot_required | default(false)
         else 'It has no agent yet' }}, so run verify.yml after that.
  when: __gpunode_verify_is_too_early | bool

- name: Verify the node
  when: not __gpunode_verify_is_too_early | bool
  block:
    - name: Compare the agent with the cluster
      ansible.builtin.import_tasks: node.yml

    - name: Run a test pod for each resource
      ansible.builtin.include_tasks: pod.yml
      loop: "{{ __gpunode_verify_resources | selectattr('healthy') | map(attribute='name') | list }}"
      loop_control:
        loop_var: __gpunode_verify_resource
      when: gpunode_verify_pod_image | length > 0 and not ansible_check_mode

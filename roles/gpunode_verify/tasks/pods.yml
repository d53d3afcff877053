---
# Runs a test pod for each resource that has a healthy device in gpunode_verify_status.
- name: Run a test pod for each resource
  ansible.builtin.include_tasks: pod.yml
  loop: "{{ gpunode_verify_status.resources | default([]) | selectattr('healthy') | list }}"
  loop_control:
    loop_var: __gpunode_verify_resource
    label: "{{ __gpunode_verify_resource.name }}"
  when: gpunode_verify_pod_image | length > 0 and not ansible_check_mode

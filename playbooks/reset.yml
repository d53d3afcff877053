---
- name: Remove what gpunode added, and leave the driver
  hosts: gpu_nodes
  serial: "{{ gpunode_batches | default([1, '20%']) }}"
  max_fail_percentage: 0
  become: true
  gather_facts: false
  tasks:
    - name: Remove the agent
      ansible.builtin.import_role:
        name: gpunode_agent
        tasks_from: reset
      tags: agent

    - name: Restore the container runtime
      ansible.builtin.import_role:
        name: gpunode_runtime
        tasks_from: reset
      tags: runtime

    - name: Remove the kernel's settings
      ansible.builtin.import_role:
        name: gpunode_kernel
        tasks_from: reset
      tags: kernel

    - name: Remove the RuntimeClass
      ansible.builtin.import_role:
        name: gpunode_verify
        tasks_from: reset
      tags: verify

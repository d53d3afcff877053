---
- name: Connect to the hosts
  hosts: gpu_nodes
  become: true
  gather_facts: false
  roles:
    - {role: gpunode_common, tags: always}
  tasks:
    # `serial` counts failed hosts too, so roll out to a group of only those that passed.
    - name: Group the hosts that passed
      ansible.builtin.group_by:
        key: gpunode_fit_hosts
      changed_when: false
      tags: always

- name: Remove what gpunode added, and leave the driver
  # The new group alone would be in the order in which hosts answered, not that of the inventory.
  hosts: gpu_nodes:&gpunode_fit_hosts
  serial: "{{ gpunode_batches | default([1, '20%']) }}"
  any_errors_fatal: true
  become: true
  gather_facts: false
  tasks:
    # This comes first, because it refuses to run while pods use the runtime handler.
    - name: Restore the container runtime
      ansible.builtin.import_role:
        name: gpunode_runtime
        tasks_from: reset
      tags: runtime

    - name: Remove the agent
      ansible.builtin.import_role:
        name: gpunode_agent
        tasks_from: reset
      tags: agent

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

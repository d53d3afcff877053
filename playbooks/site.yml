---
# A host that fails here drops out unchanged, and the others continue.
- name: Check the hosts
  hosts: gpu_nodes
  become: true
  gather_facts: false
  roles:
    - {role: gpunode_common, tags: always}
    - {role: gpunode_preflight, tags: preflight}
    - {role: gpunode_driver, tags: driver, when: gpunode_driver_mode != 'manage'}
  tasks:
    # `serial` counts failed hosts too, so roll out to a group of only those that passed.
    - name: Group the hosts that passed
      ansible.builtin.group_by:
        key: gpunode_fit_hosts
      changed_when: false
      tags: always

# A host that fails here stops the rollout.
- name: Make the hosts GPU nodes
  # The new group alone would be in the order in which hosts answered, not that of the inventory.
  hosts: gpu_nodes:&gpunode_fit_hosts
  serial: "{{ gpunode_batches | default([1, '20%']) }}"
  any_errors_fatal: true
  become: true
  gather_facts: false
  roles:
    - {role: gpunode_driver, tags: driver, when: gpunode_driver_mode == 'manage'}
    - {role: gpunode_kernel, tags: kernel}
    - {role: gpunode_runtime, tags: runtime}
    - {role: gpunode_agent, tags: agent}
    - {role: gpunode_verify, tags: verify}

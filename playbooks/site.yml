---
# A host that fails here drops out unchanged, and the others go on.
- name: Examine the hosts
  hosts: gpu_nodes
  become: true
  gather_facts: false
  roles:
    - {role: gpunode_preflight, tags: preflight}
    - {role: gpunode_driver, tags: driver, when: gpunode_driver_mode != 'manage'}

# A host that fails here stops the rollout.
- name: Make the hosts GPU nodes
  hosts: gpu_nodes
  serial: "{{ gpunode_batches | default([1, '20%']) }}"
  max_fail_percentage: 0
  become: true
  gather_facts: false
  roles:
    - {role: gpunode_driver, tags: driver, when: gpunode_driver_mode == 'manage'}
    - {role: gpunode_kernel, tags: kernel}
    - {role: gpunode_runtime, tags: runtime}
    - {role: gpunode_agent, tags: agent}
    - {role: gpunode_verify, tags: verify}

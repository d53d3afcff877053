---
- name: Make the hosts GPU nodes
  hosts: gpu_nodes
  become: true
  gather_facts: false
  roles:
    - {role: gpunode_preflight, tags: always}
    - {role: gpunode_kernel, tags: kernel}
    - {role: gpunode_runtime, tags: runtime}
    - {role: gpunode_agent, tags: agent}
    # After the agent, which can wait for a driver and knows what is wrong with one.
    - {role: gpunode_driver, tags: driver}
    - {role: gpunode_verify, tags: verify}

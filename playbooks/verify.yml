---
- name: Check that the GPUs have reached the cluster
  hosts: gpu_nodes
  become: true
  gather_facts: false
  roles:
    - gpunode_verify

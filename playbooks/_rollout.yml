---
# The plays that migrate, rollback, upgrade, upgrade_driver and mig share. Do not run this alone.
- name: Connect to the hosts
  hosts: gpu_nodes
  become: true
  gather_facts: false
  roles:
    - gpunode_common
  tasks:
    - name: Require a kubeconfig
      ansible.builtin.assert:
        that: gpunode_common_kubeconfig | length > 0
        fail_msg: This playbook needs gpunode_common_kubeconfig, a file on the controller.
        quiet: true

    # `serial` counts failed hosts too, so roll out to a group of only those that passed.
    - name: Group the hosts that passed
      ansible.builtin.group_by:
        key: gpunode_fit_hosts
      changed_when: false

- name: Change one canary, and then the other hosts in batches
  # The new group alone would be in the order in which hosts answered, not that of the inventory.
  hosts: gpu_nodes:&gpunode_fit_hosts
  serial: "{{ gpunode_batches | default([1, '20%']) }}"
  become: true
  gather_facts: false
  roles:
    - gpunode_fleet

- name: Report the outcome
  hosts: gpu_nodes:&gpunode_fit_hosts
  gather_facts: false
  tasks:
    - name: List the hosts that failed or were skipped
      ansible.builtin.import_role:
        name: gpunode_fleet
        tasks_from: outcome

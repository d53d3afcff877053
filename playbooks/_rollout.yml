---
# What migrate, rollback, upgrade, upgrade_driver and mig share. Not to be run alone.
- name: Reach the hosts
  hosts: gpu_nodes
  become: true
  gather_facts: false
  roles:
    - gpunode_common
  tasks:
    - name: Require a way to the cluster
      ansible.builtin.assert:
        that: gpunode_common_kubeconfig | length > 0
        fail_msg: This playbook needs gpunode_common_kubeconfig, a file on the controller.
        quiet: true

    # Or those that have dropped out would still fill the batches.
    - name: Gather the hosts that go on
      ansible.builtin.group_by:
        key: gpunode_fit_hosts
      changed_when: false

- name: Roll out, from one canary on
  # The new group alone would be in the order in which hosts answered, not that of the inventory.
  hosts: gpu_nodes:&gpunode_fit_hosts
  serial: "{{ gpunode_batches | default([1, '20%']) }}"
  become: true
  gather_facts: false
  roles:
    - gpunode_common
    - gpunode_fleet

- name: Sum up
  hosts: gpu_nodes:&gpunode_fit_hosts
  gather_facts: false
  tasks:
    - name: Name the hosts that were not begun
      ansible.builtin.debug:
        msg: Left as it was, since the rollout stopped at its failure budget.
      when: __gpunode_fleet_is_stopped

    - name: Name the hosts that failed
      ansible.builtin.fail:
        msg: "{{ __gpunode_fleet_error }}"
      when: __gpunode_fleet_error is defined

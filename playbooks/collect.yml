---
- name: Collect support bundles and report on the fleet, changing no host
  hosts: gpu_nodes
  become: true
  gather_facts: false
  tasks:
    - name: Prepare the controller  # noqa: run-once (one directory for the fleet)
      run_once: true
      delegate_to: localhost
      become: false
      block:
        - name: Create a private directory for the bundles
          ansible.builtin.import_role:
            name: gpunode_collect
            tasks_from: directory

    - name: Connect to the host
      ansible.builtin.raw: "true"
      register: __gpunode_connection
      changed_when: false
      check_mode: false
      ignore_unreachable: true

    - name: Collect the host's support bundle
      ansible.builtin.import_role:
        name: gpunode_collect
      when: __gpunode_connection is not unreachable and not ansible_check_mode

    - name: Report on the fleet  # noqa: run-once (one report for the fleet)
      run_once: true
      delegate_to: localhost
      become: false
      when: not ansible_check_mode
      block:
        - name: Write the report
          ansible.builtin.import_role:
            name: gpunode_collect
            tasks_from: report

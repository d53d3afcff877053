---
- name: Require a working driver on the host
  ansible.builtin.include_role:
    name: gpunode_driver
    tasks_from: check

- name: Require a valid configuration
  ansible.builtin.include_role:
    name: gpunode_common
    tasks_from: refuse
  vars:
    gpunode_common_refused_action: install an agent that could not start
    gpunode_common_findings: "{{ gpunode_common_diagnosis.findings | selectattr('id', '==', 'config.invalid') | list }}"

- name: Install the agent, in shadow mode from its first start
  ansible.builtin.include_role:
    name: gpunode_agent
  vars:
    gpunode_agent_shadow: true

# In check mode, a host that had no agent still has none to ask.
- name: Match the agent to the old plugin
  when: not ansible_check_mode or gpunode_fleet_run.status | length > 0
  block:
    - name: Adopt the resource names and device IDs that the old plugin advertises
      gpunode_command:
        command: [adopt]
        mode: change

    - name: Show what would change, and stop if a job would not survive
      ansible.builtin.import_tasks: diff.yml

    - name: Store the old MIG manager's layout, to restore it at each boot
      gpunode_command:
        command: [mig, keep]
        mode: change

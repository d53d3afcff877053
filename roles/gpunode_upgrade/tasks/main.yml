---
- name: Compare the package with what is installed
  ansible.builtin.include_role:
    name: gpunode_agent
    tasks_from: package

- name: Require an agent to upgrade
  ansible.builtin.assert:
    that: __gpunode_agent_dpkg.stdout is match('(?!not-installed|config-files).')
    fail_msg: gpunode is not installed here. Use site.yml or migrate.yml.
    quiet: true

- name: Note whether that version is installed
  ansible.builtin.set_fact:
    __gpunode_upgrade_was_installed: "{{ __gpunode_agent_is_wanted }}"

- name: Change the version
  when: not __gpunode_agent_is_wanted
  vars:
    __gpunode_agent_keeps_config: true
  block:
    - name: Stop, before any cordon, where the new version would refuse the configuration
      ansible.builtin.include_role:
        name: gpunode_agent
        tasks_from: check

    - name: Let the cluster's Prometheus scrape the new version
      ansible.builtin.include_role:
        name: gpunode_agent
        tasks_from: networks

    - name: Keep new pods off the node, since kubelet fails those that meet the restart
      ansible.builtin.include_role:
        name: gpunode_fleet
        tasks_from: cordon

    - name: Install the package, and leave the configuration
      ansible.builtin.include_role:
        name: gpunode_agent
        tasks_from: install

# A plain `apt upgrade` may have installed this version, and it does not write the list.
- name: Let the cluster's Prometheus scrape a version that is installed already
  when: __gpunode_upgrade_was_installed
  block:
    - name: Write the cluster's addresses
      ansible.builtin.include_role:
        name: gpunode_agent
        tasks_from: networks

    # The next step reports an agent that is stopped, or that refuses its file.
    - name: Have the agent read them  # noqa: no-handler (the next step must see the result)
      ansible.builtin.command:
        argv: [gpunode, config, reload]
      changed_when: true
      failed_when: false
      when: __gpunode_agent_networks_written is changed

- name: Verify the node
  ansible.builtin.include_role:
    name: gpunode_fleet
    tasks_from: verify

- name: Require that the IDs and faults are as they were
  ansible.builtin.assert:
    that: __gpunode_upgrade_lasting[0] is subset(__gpunode_upgrade_lasting[1])
    fail_msg: This version no longer has {{ __gpunode_upgrade_lasting[0] | difference(__gpunode_upgrade_lasting[1]) | join(', ') }}.
    quiet: true
  when: __gpunode_fleet_baseline | length > 0 and not ansible_check_mode

---
# What upgrade.yml does on each node. It changes the package and leaves the host's configuration as it is.
- name: Compare the package with what is installed
  ansible.builtin.import_tasks: package.yml

- name: Require an agent to upgrade
  ansible.builtin.assert:
    that: __gpunode_agent_dpkg.stdout is match('(?!not-installed|config-files).')
    fail_msg: gpunode is not installed here. Use site.yml or migrate.yml.
    quiet: true

- name: Stop before the cordon if the new version would refuse the configuration
  ansible.builtin.include_tasks: check.yml
  vars:
    __gpunode_agent_keeps_config: true
  when: not __gpunode_agent_is_current

# This runs even if the version is installed, because a plain `apt upgrade` does not write the list.
- name: Allow the cluster's Prometheus to scrape the agent
  ansible.builtin.import_tasks: networks.yml

- name: Cordon the node, in case either agent cannot hand kubelet's connections over
  gpunode_rollout:
    step: prepare
    run: "{{ gpunode_fleet_run }}"
  when: not __gpunode_agent_is_current

- name: Install the package
  ansible.builtin.include_tasks: install.yml
  vars:
    __gpunode_agent_keeps_config: true
  when: not __gpunode_agent_is_current

- name: Reload an agent that was not restarted  # noqa: no-handler (the verification comes next)
  ansible.builtin.command:
    argv: [gpunode, config, reload]
  changed_when: true
  failed_when: false  # The verification reports an agent that is stopped or refuses its file.
  when: __gpunode_agent_is_current and __gpunode_agent_networks_written is changed

---
- name: Compare the package with what is installed
  ansible.builtin.import_tasks: package.yml

- name: Stop if the new version would refuse the configuration
  ansible.builtin.include_tasks: check.yml
  when: not __gpunode_agent_is_current

- name: Allow the cluster's Prometheus to scrape the agent
  ansible.builtin.import_tasks: networks.yml

- name: Install the package
  ansible.builtin.include_tasks: install.yml
  when: not __gpunode_agent_is_current

- name: Configure the agent
  ansible.builtin.import_tasks: configure.yml

---
- name: Require the package on the controller
  ansible.builtin.assert:
    that:
      - __gpunode_agent_packages | length == 1
      - __gpunode_agent_file_name is match('gpunode_[^_]+_all[.]deb$')
    fail_msg: >-
      Expected one gpunode_<version>_all.deb at {{ __gpunode_agent_pattern }}.
      Run `make deb`, or set gpunode_agent_package.
    quiet: true

- name: Ask dpkg what is installed
  ansible.builtin.command:
    argv: [dpkg-query, --show, "--showformat=${db:Status-Status} ${Version}", gpunode]
  register: __gpunode_agent_dpkg
  changed_when: false
  failed_when: __gpunode_agent_dpkg.rc > 1
  check_mode: false

- name: Install the package
  ansible.builtin.include_tasks: install.yml
  when: __gpunode_agent_dpkg.stdout != 'installed ' ~ __gpunode_agent_version

- name: Write the configuration
  ansible.builtin.template:
    src: config.yaml.j2
    dest: "{{ __gpunode_agent_config_file }}"
    mode: "0644"
    validate: gpunode config check %s
  notify: Reload the agent

- name: Have the agent running, now and at boot
  ansible.builtin.systemd_service:
    name: gpunode.service
    enabled: true
    state: started
  when: __gpunode_agent_is_installed | bool or not ansible_check_mode

- name: Apply the configuration before anything checks the agent
  ansible.builtin.meta: flush_handlers

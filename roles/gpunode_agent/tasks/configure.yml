---
- name: Write the configuration
  ansible.builtin.template:
    src: config.yaml.j2
    dest: "{{ __gpunode_agent_config_file }}"
    mode: "0644"
    validate: gpunode config check %s

# These are tasks and not handlers, because asking the agent on every run also finishes a run that
# was interrupted.
- name: Apply the configuration
  when: not ansible_check_mode or __gpunode_agent_is_installed | bool
  block:
    - name: Check the files that the configuration names, even if it has not changed
      ansible.builtin.command:
        argv: [gpunode, config, check]
      changed_when: false

    # Exit code 1 means that a change needs a restart, and 3 that the agent is not running.
    - name: Reload the configuration
      gpunode_command:
        command: [config, reload]
        mode: apply
      register: __gpunode_agent_reload
      failed_when: __gpunode_agent_reload.exit_code | default(none) not in [0, 1, 3]

    - name: Announce the restart
      ansible.builtin.debug:
        msg: "{{ 'Would' if ansible_check_mode else 'About to' }} restart gpunode.service. Running pods keep their GPUs."
      when: __gpunode_agent_reload.exit_code != 0

    - name: Start the agent, or restart it if the reload was not enough
      ansible.builtin.systemd_service:
        name: gpunode.service
        enabled: true
        state: "{{ 'started' if __gpunode_agent_reload.exit_code == 0 else 'restarted' }}"

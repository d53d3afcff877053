---
- name: Write the configuration
  ansible.builtin.template:
    src: config.yaml.j2
    dest: "{{ __gpunode_agent_config_file }}"
    mode: "0644"
    validate: gpunode config check %s

# No handlers: asking the agent each time also finishes a run that was cut short.
- name: Bring the agent into line
  when: not ansible_check_mode or __gpunode_agent_is_installed | bool
  block:
    - name: Check the files that the configuration names, even if it has not changed
      ansible.builtin.command:
        argv: [gpunode, config, check]
      changed_when: false

    # Exit code 1: a change needs a restart. 3: the agent is not running.
    - name: Reload the configuration
      ansible.builtin.command:
        argv: "{{ ['gpunode', 'config', 'reload'] + (['--dry-run'] if ansible_check_mode else []) }}"
      register: __gpunode_agent_reload
      changed_when: __gpunode_agent_reload.rc == 0 and 'nothing' not in __gpunode_agent_reload.stdout
      failed_when: __gpunode_agent_reload.rc not in [0, 1, 3]
      check_mode: false

    - name: Announce the restart
      ansible.builtin.debug:
        msg: "{{ 'Would' if ansible_check_mode else 'About to' }} restart gpunode.service. Running pods keep their GPUs."
      when: __gpunode_agent_reload.rc != 0

    - name: Have the agent running, restarting it only if the reload was not enough
      ansible.builtin.systemd_service:
        name: gpunode.service
        enabled: true
        state: "{{ 'started' if __gpunode_agent_reload.rc == 0 else 'restarted' }}"

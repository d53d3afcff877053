---
# The package starts the agent, which must not run on the defaults even for a moment.
- name: Put the configuration in place before the first start
  when: not __gpunode_agent_is_installed | bool
  block:
    - name: Create /etc/gpunode
      ansible.builtin.file:
        path: "{{ __gpunode_agent_config_file | dirname }}"
        state: directory
        mode: "0755"

    - name: Write the first configuration
      ansible.builtin.template:
        src: config.yaml.j2
        dest: "{{ __gpunode_agent_config_file }}"
        mode: "0644"

- name: Say what would be installed
  ansible.builtin.debug:
    msg: Would install gpunode {{ __gpunode_agent_version }} and restart the agent.
  changed_when: true
  when: ansible_check_mode

- name: Install from a temporary copy
  when: not ansible_check_mode
  block:
    - name: Make room for the package
      ansible.builtin.tempfile:
        state: directory
        prefix: gpunode.
      register: __gpunode_agent_scratch

    - name: Copy the package
      ansible.builtin.copy:
        src: "{{ __gpunode_agent_packages[0] }}"
        dest: "{{ __gpunode_agent_scratch.path }}/gpunode.deb"
        mode: "0644"

    - name: Install it, which restarts the agent and nothing else
      ansible.builtin.apt:
        deb: "{{ __gpunode_agent_scratch.path }}/gpunode.deb"
        allow_downgrade: true
        update_cache: true
        cache_valid_time: 3600
      environment:
        # On Ubuntu, apt would otherwise restart any service that uses an outdated library.
        NEEDRESTART_SUSPEND: "1"
  always:
    - name: Remove the copy
      ansible.builtin.file:
        path: "{{ __gpunode_agent_scratch.path }}"
        state: absent
      when: __gpunode_agent_scratch.path is defined

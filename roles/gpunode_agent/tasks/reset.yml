---
- name: Ask dpkg what is installed
  ansible.builtin.import_tasks: query.yml

- name: Protect running jobs
  ansible.builtin.include_tasks: guard.yml
  when: __gpunode_agent_is_installed | bool

- name: Clean the Node
  when: gpunode_agent_reset_node | bool
  block:
    - name: Stop the agent, which would put its labels back
      ansible.builtin.systemd_service:
        name: gpunode.service
        state: stopped
      register: __gpunode_agent_stop
      when: __gpunode_agent_is_installed | bool

    - name: Take our labels and conditions off the Node
      ansible.builtin.import_role:
        name: gpunode_common
        tasks_from: change
      vars:
        __gpunode_common_purpose: take our labels and conditions off the Node
        __gpunode_common_arguments: [node, reset]
  rescue:
    - name: Start the agent again  # noqa: no-handler (handlers do not run after a failure)
      ansible.builtin.systemd_service:
        name: gpunode.service
        state: started
      when: __gpunode_agent_stop is changed

    - name: Give up
      ansible.builtin.fail:
        msg: >-
          The Node could not be cleaned, so the agent stays.
          If the cluster is gone, set gpunode_agent_reset_node to false.

- name: Purge the package
  when: __gpunode_agent_dpkg.stdout is match('(?!not-installed).')
  block:
    # A plain --autoremove would take other people's leftovers too, such as old kernels.
    - name: Ask apt what only gpunode needs
      ansible.builtin.command:
        argv: [apt-get, --simulate, purge, --autoremove, gpunode]
      register: __gpunode_agent_unneeded
      changed_when: false
      check_mode: false

    - name: Purge it, and the libraries that came with it
      ansible.builtin.command:
        argv: >-
          {{ __gpunode_agent_apt + ['purge', 'gpunode'] + (['--simulate'] if ansible_check_mode else [])
             + __gpunode_agent_unneeded.stdout | regex_findall('(?m)^Purg (\S+)')
               | intersect(['libyaml-0-2', 'python3-systemd', 'python3-yaml']) }}
      environment: "{{ __gpunode_agent_apt_environment }}"
      register: __gpunode_agent_purge
      changed_when: true
      check_mode: false

    - name: Say what stays for the pods that are left
      ansible.builtin.debug:
        msg: "{{ item }}"
      loop: "{{ __gpunode_agent_purge.stdout_lines | select('match', 'Kept until') | list }}"
      loop_control:
        label: kept

# Left by a first run that stopped before the package was installed.
- name: Remove the list of the cluster's addresses
  ansible.builtin.file:
    path: "{{ __gpunode_agent_networks_file }}"
    state: absent

- name: Remove the configuration
  ansible.builtin.command:
    argv: [rm, --dir, --force, "{{ __gpunode_agent_config_file }}", "{{ __gpunode_agent_config_file | dirname }}"]
    removes: "{{ __gpunode_agent_config_file }}"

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

    - name: Remove gpunode's labels and conditions from the Node
      gpunode_command:
        command: [node, reset]
        mode: change
  rescue:
    - name: Start the agent again  # noqa: no-handler (handlers do not run after a failure)
      ansible.builtin.systemd_service:
        name: gpunode.service
        state: started
      when: __gpunode_agent_stop is changed

    - name: Stop, and keep the agent
      ansible.builtin.fail:
        msg: >-
          The Node could not be cleaned, so the agent stays installed.
          If the cluster is gone, set gpunode_agent_reset_node to false.

- name: Purge the package
  when: __gpunode_agent_dpkg.stdout is match('(?!not-installed).')
  block:
    # A plain --autoremove would also remove unrelated packages, such as old kernels.
    - name: Ask apt what only gpunode needs
      ansible.builtin.command:
        argv: [apt-get, --simulate, purge, --autoremove, gpunode]
      register: __gpunode_agent_unneeded
      changed_when: false
      check_mode: false

    - name: Purge the package and the libraries that came with it
      ansible.builtin.command:
        argv: >-
          {{ __gpunode_agent_apt + ['purge', 'gpunode'] + (['--simulate'] if ansible_check_mode else [])
             + __gpunode_agent_unneeded.stdout | regex_findall('(?m)^Purg (\S+)')
               | intersect(['libyaml-0-2', 'python3-systemd', 'python3-yaml']) }}
      environment: "{{ __gpunode_agent_apt_environment }}"
      changed_when: true
      check_mode: false

    # The package's postrm keeps this directory only if a pod may still have a GPU.
    - name: Check whether the purge has kept files for running pods
      ansible.builtin.stat:
        path: /run/gpunode-pods
      register: __gpunode_agent_pod_files
      when: not ansible_check_mode

    - name: Say what the purge has kept
      ansible.builtin.debug:
        msg: >-
          Kept until the next boot, since kubelet may restart containers that use them:
          /dev/gpunode, /run/gpunode-pods, gpunode's CDI specs in /run/cdi and any MPS daemons.
      when: __gpunode_agent_pod_files.stat.exists | default(false)

# A first run that stopped before it installed the package leaves these two files behind.
- name: Remove the list of the cluster's addresses
  ansible.builtin.file:
    path: "{{ __gpunode_agent_networks_file }}"
    state: absent

- name: Remove the configuration
  ansible.builtin.command:
    argv: [rm, --dir, --force, "{{ __gpunode_agent_config_file }}", "{{ __gpunode_agent_config_file | dirname }}"]
    removes: "{{ __gpunode_agent_config_file }}"

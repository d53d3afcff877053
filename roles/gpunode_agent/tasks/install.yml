---
# Installs the package. This needs the results of package.yml and check.yml.
- name: Protect running jobs
  ansible.builtin.import_tasks: guard.yml

# The package starts the agent, which must not run on the defaults even for a moment.
- name: Put the configuration in place before the first start
  when: not __gpunode_agent_is_installed | bool and not __gpunode_agent_keeps_config | default(false)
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

# The new version should not start on a file that it refuses. If the installed version cannot read
# the replacement, this task leaves the file for configure.yml to replace, and the new version
# starts on the settings that the package saves.
- name: Replace a configuration that the new version refuses
  ansible.builtin.template:
    src: config.yaml.j2
    dest: "{{ __gpunode_agent_config_file }}"
    mode: "0644"
    validate: gpunode config check %s
  failed_when: false
  when: __gpunode_agent_is_installed | bool and __gpunode_agent_host_config_check.rc != 0

- name: Announce the installation
  ansible.builtin.debug:
    msg: >-
      {{ 'Would' if ansible_check_mode else 'About to' }} install gpunode
      {{ __gpunode_agent_version }}, reload systemd's unit files and restart gpunode.service.
  changed_when: ansible_check_mode

- name: Install from a temporary copy
  when: not ansible_check_mode
  block:
    - name: Create a temporary directory for the package
      ansible.builtin.tempfile:
        state: directory
        prefix: gpunode.
      register: __gpunode_agent_scratch

    - name: Copy the package
      ansible.builtin.copy:
        src: "{{ __gpunode_agent_packages[0] }}"
        dest: "{{ __gpunode_agent_scratch.path }}/gpunode.deb"
        mode: "0644"

    - name: Copy and unpack the offline bundle
      ansible.builtin.unarchive:
        src: "{{ gpunode_agent_offline_archive }}"
        dest: "{{ __gpunode_agent_scratch.path }}"
        extra_opts: [--strip-components=1]
      when: gpunode_agent_offline_archive | length > 0

    - name: Install the package with only the offline bundle as a repository
      ansible.builtin.command:
        argv: [sh, "{{ __gpunode_agent_scratch.path }}/install.sh", "{{ __gpunode_agent_scratch.path }}/gpunode.deb"]
      environment: "{{ __gpunode_agent_apt_environment }}"
      changed_when: true
      when: gpunode_agent_offline_archive | length > 0

    - name: Refresh apt's lists, for the package's dependencies
      ansible.builtin.command:
        argv: "{{ __gpunode_agent_apt + ['update'] }}"
      changed_when: false
      failed_when: false  # One dead repository is no reason to stop. The next task fails if it matters.
      when: not gpunode_agent_offline_archive

    # The apt module is not used, because it marks a file's dependencies as manually installed.
    - name: Install the package, which restarts the agent and nothing else
      ansible.builtin.command:
        argv: >-
          {{ __gpunode_agent_apt + ['install', '--allow-downgrades', '--no-remove',
                                    '--no-install-recommends', __gpunode_agent_scratch.path ~ '/gpunode.deb'] }}
      environment: "{{ __gpunode_agent_apt_environment }}"
      changed_when: true
      when: not gpunode_agent_offline_archive
  always:
    - name: Remove the temporary directory
      ansible.builtin.file:
        path: "{{ __gpunode_agent_scratch.path }}"
        state: absent
      when: __gpunode_agent_scratch.path is defined

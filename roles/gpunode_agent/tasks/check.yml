---
# Checks the configuration, and the files that it names, with the version that is about to be
# installed. It changes nothing on the host, and sets __gpunode_agent_host_config_check.
- name: Check the configuration with the version to be installed
  check_mode: false
  vars:
    # The payload supplies PyYAML to a host that does not have the package's dependencies yet.
    __gpunode_agent_check: >-
      env PYTHONPATH=tree/usr/lib/gpunode:/usr/lib/python3/dist-packages:gpunode.pyz
      /usr/bin/python3 -SBm gpunode config check
  block:
    - name: Create a temporary directory for the check
      ansible.builtin.tempfile:
        state: directory
        prefix: gpunode.
      register: __gpunode_agent_check_directory
      changed_when: false

    - name: Copy the package to the temporary directory
      ansible.builtin.copy:
        src: "{{ item.value }}"
        dest: "{{ __gpunode_agent_check_directory.path }}/{{ item.key }}"
        mode: "0644"
      loop: "{{ {'gpunode.deb': __gpunode_agent_packages[0], 'gpunode.pyz': gpunode_common_payload_file} | dict2items }}"
      loop_control:
        label: "{{ item.key }}"
      changed_when: false
      diff: false
      when: item.key == 'gpunode.deb' or not __gpunode_agent_is_installed | bool

    # An error in this file fails the host only if the role is not about to replace the file.
    - name: Check the host's configuration
      ansible.builtin.shell:
        cmd: dpkg-deb --extract gpunode.deb tree && {{ __gpunode_agent_check }}
        chdir: "{{ __gpunode_agent_check_directory.path }}"
      register: __gpunode_agent_host_config_check
      changed_when: false
      failed_when: __gpunode_agent_host_config_check.rc != 0 and __gpunode_agent_keeps_config | default(false)

    - name: Check the configuration that will replace it
      when: not __gpunode_agent_keeps_config | default(false)
      block:
        - name: Write the inventory's configuration to the temporary directory
          ansible.builtin.template:
            src: config.yaml.j2
            dest: "{{ __gpunode_agent_check_directory.path }}/gpunode_agent_config"
            mode: "0644"
          changed_when: false
          diff: false

        - name: Check the inventory's configuration
          ansible.builtin.command:
            cmd: "{{ __gpunode_agent_check }} gpunode_agent_config"
            chdir: "{{ __gpunode_agent_check_directory.path }}"
          changed_when: false
  always:
    - name: Remove the temporary directory
      ansible.builtin.file:
        path: "{{ __gpunode_agent_check_directory.path }}"
        state: absent
      changed_when: false
      when: __gpunode_agent_check_directory.path is defined

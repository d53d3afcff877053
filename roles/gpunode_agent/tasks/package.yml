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
  ansible.builtin.import_tasks: query.yml

- name: Record whether the package's version is installed
  ansible.builtin.set_fact:
    __gpunode_agent_is_current: "{{ __gpunode_agent_dpkg.stdout == 'installed ' ~ __gpunode_agent_version }}"

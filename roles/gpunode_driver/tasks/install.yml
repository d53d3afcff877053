---
# Sets gpunode_driver_installation, whose `report` says what has changed or would change.
- name: Refuse a version that YAML has read as a number
  ansible.builtin.assert:
    that: gpunode_driver_version is not float
    fail_msg: Set gpunode_driver_version, in quotes, to a version or a branch such as "550".
    quiet: true

- name: Install the driver
  gpunode_command:
    command: [driver, install]
    mode: change
    options:
      version: "{{ gpunode_driver_version }}"
      source: "{{ gpunode_driver_source }}"
      flavour: "{{ gpunode_driver_flavour }}"
      fabric-manager: "{{ __gpunode_driver_fabric_manager }}"
      toolkit-version: "{{ gpunode_driver_toolkit_version }}"
      package: "{{ gpunode_driver_packages }}"
      amd-package: "{{ gpunode_driver_amd_packages }}"
      repository: "{{ gpunode_driver_repositories }}"
      repository-key: "{{ __gpunode_driver_key_names }}"
      force: "{{ gpunode_driver_force | bool }}"
      download-only: "{{ gpunode_driver_download_only | default(false) | bool }}"
    controller_files: "{{ dict(__gpunode_driver_key_names | zip(gpunode_driver_repository_keys)) }}"
  register: gpunode_driver_installation

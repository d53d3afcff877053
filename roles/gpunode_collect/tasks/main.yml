---
- name: Collect the host's support bundle
  block:
    - name: Identify the host
      ansible.builtin.import_role:
        name: gpunode_common

    - name: Create a temporary directory for the bundle
      ansible.builtin.tempfile:
        state: directory
        prefix: gpunode.
      register: __gpunode_collect_scratch
      changed_when: false

    - name: Write the bundle
      gpunode_command:
        command: [bundle]
        options:
          timeout: "{{ gpunode_collect_timeout }}"
          output: "{{ __gpunode_collect_scratch.path }}/bundle.tar.gz"

    - name: Fetch the bundle
      ansible.builtin.fetch:
        src: "{{ __gpunode_collect_scratch.path }}/bundle.tar.gz"
        dest: "{{ __gpunode_collect_bundle }}"
        flat: true
      changed_when: false  # No host has changed.

    - name: Record where the bundle is
      ansible.builtin.set_fact:
        __gpunode_collect_source: {bundle: "{{ __gpunode_collect_bundle }}"}
  rescue:
    - name: Record the error as the host's row
      ansible.builtin.set_fact:
        __gpunode_collect_source: {error: "{{ ansible_failed_result.msg | default('it failed') }}"}
  always:
    - name: Remove the bundle from the host
      ansible.builtin.file:
        path: "{{ __gpunode_collect_scratch.path }}"
        state: absent
      changed_when: false
      when: __gpunode_collect_scratch.path is defined

---
- name: Stop the lab
  hosts: localhost
  gather_facts: false
  tasks:
    - name: End the VM and the control plane
      ansible.builtin.command:
        argv: ["{{ ansible_playbook_python }}", -m, lab, down]
        chdir: "{{ lookup('ansible.builtin.env', 'MOLECULE_PROJECT_DIRECTORY') }}/tests"
      changed_when: true

    - name: Forget the login
      ansible.builtin.file:
        path: "{{ molecule_instance_config }}"
        state: absent

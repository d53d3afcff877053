---
- name: Save the installed node
  hosts: localhost
  gather_facts: false
  tasks:
    - name: Save the snapshot from which most tests start
      ansible.builtin.command:
        argv: ["{{ ansible_playbook_python }}", -m, lab, save, installed]
        chdir: "{{ lookup('ansible.builtin.env', 'MOLECULE_PROJECT_DIRECTORY') }}/tests"
      changed_when: true

---
- name: Start the lab
  hosts: localhost
  gather_facts: false
  vars:
    project: "{{ lookup('ansible.builtin.env', 'MOLECULE_PROJECT_DIRECTORY') }}"
  tasks:
    - name: Boot the VM and join it to a control plane, which takes a minute or two
      ansible.builtin.command:
        argv: ["{{ ansible_playbook_python }}", -m, lab, up]
        chdir: "{{ project }}/tests"
      changed_when: true

    - name: Tell Molecule how to log in
      ansible.builtin.copy:
        content: "{{ [login | combine({'instance': 'gpu-1'})] | to_json }}"
        dest: "{{ molecule_instance_config }}"
        mode: "0600"
      vars:
        login: "{{ lookup('ansible.builtin.file', project ~ '/build/lab/vm/login.json') | from_json }}"

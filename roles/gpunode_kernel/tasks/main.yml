---
# modprobe says "insmod" only for a module that is neither loaded nor built in.
- name: Load the modules
  ansible.builtin.command:
    argv: >-
      {{ ['modprobe', '--verbose', '--all'] + (['--dry-run'] if ansible_check_mode else [])
         + ['--'] + gpunode_kernel_modules }}
  register: __gpunode_kernel_modprobe
  changed_when: "'insmod' in __gpunode_kernel_modprobe.stdout"
  check_mode: false
  when: gpunode_kernel_modules | length > 0

- name: Load the modules at boot
  ansible.builtin.template:
    src: modules.conf.j2
    dest: /etc/modules-load.d/gpunode.conf
    mode: "0644"

- name: Read the inotify limits
  ansible.builtin.command:
    argv: "{{ __gpunode_kernel_read_limits }}"
  register: __gpunode_kernel_before
  changed_when: false
  check_mode: false

- name: Set the inotify limits at boot
  ansible.builtin.template:
    src: sysctl.conf.j2
    dest: "{{ __gpunode_kernel_sysctl_file }}"
    mode: "0644"

- name: Raise the inotify limits now
  when: __gpunode_kernel_live != __gpunode_kernel_wanted | map('int') | list
  block:
    - name: Apply our file alone
      ansible.builtin.command:
        argv: [/lib/systemd/systemd-sysctl, "{{ __gpunode_kernel_sysctl_file }}"]
      changed_when: true

    - name: Read the limits back
      ansible.builtin.command:
        argv: "{{ __gpunode_kernel_read_limits }}"
      register: __gpunode_kernel_after
      changed_when: false
      failed_when: __gpunode_kernel_after.stdout_lines != __gpunode_kernel_wanted | map('string') | list
      when: not ansible_check_mode

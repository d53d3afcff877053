---
# README.md describes this, which the job's role passes to gpunode_rollout.
gpunode_fleet_run: "{{ __gpunode_fleet_begin.run }}"

# The hosts that have dropped out of the play, and those whose failure main.yml has caught.
__gpunode_fleet_failed_hosts: >-
  {{ ansible_play_hosts_all | difference(ansible_play_hosts)
     + ansible_play_hosts | zip(ansible_play_hosts | map('extract', hostvars))
       | selectattr('1.__gpunode_fleet_error', 'defined') | map('first') | list }}

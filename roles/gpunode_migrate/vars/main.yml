---
# Whether kubelet had the agent's devices when this run began.
__gpunode_migrate_was_advertising: >-
  {{ gpunode_fleet_run.status.resources | default([]) | map(attribute='kubelet_connected') is any }}
# This is false for a run that continues a migration in which the old plugin has already gone.
__gpunode_migrate_is_new: "{{ not __gpunode_migrate_stack.was_off and not __gpunode_migrate_was_advertising | bool }}"

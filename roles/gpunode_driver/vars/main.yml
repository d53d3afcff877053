---
__gpunode_driver_status: "{{ __gpunode_driver_query.stdout | from_json }}"
__gpunode_driver_ready: "{{ __gpunode_driver_status.drivers | selectattr('state', '==', 'ready') | list }}"
__gpunode_driver_healthy: "{{ __gpunode_driver_status.gpus | selectattr('healthy') | list }}"

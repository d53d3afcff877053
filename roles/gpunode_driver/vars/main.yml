---
__gpunode_driver_links: [pci, module, library, devices, fabric]
# The kernel role and the agent's package mend these.
__gpunode_driver_mended_later: [driver.module_unloaded, devices.missing]
__gpunode_driver_key_names: >-
  {{ ['key-'] | product(range(gpunode_driver_repository_keys | length)) | map('join') | list }}
__gpunode_driver_keys: >-
  {{ query('ansible.builtin.file', *gpunode_driver_repository_keys, rstrip=false)
     | map('b64encode') | list }}
__gpunode_driver_fabric_manager: >-
  {{ 'auto' if gpunode_driver_fabric_manager == 'auto'
     else gpunode_driver_fabric_manager | bool | ternary('yes', 'no') }}

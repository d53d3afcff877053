---
__gpunode_driver_stages: [pci, module, library, devices, fabric]
# The kernel role and the agent's package fix these later.
__gpunode_driver_fixed_later: [driver.module_unloaded, devices.missing]
# A check that a busy host did not run is no evidence against the driver. If the driver does not
# work, the agent reports that, and gpunode_verify asks the agent.
__gpunode_driver_findings: "{{ gpunode_common_diagnosis.findings | rejectattr('id', '==', 'doctor.host_busy') | list }}"
__gpunode_driver_faults: >-
  {{ __gpunode_driver_findings
     | selectattr('link', 'in', __gpunode_driver_stages)
     | selectattr('severity', 'in', ['fault', 'unchecked'])
     | rejectattr('id', 'in', __gpunode_driver_fixed_later) | list }}
__gpunode_driver_reboot_risks: >-
  {{ __gpunode_driver_findings | selectattr('link', '==', 'reboot') | rejectattr('severity', '==', 'note') | list }}
__gpunode_driver_key_names: >-
  {{ ['key-'] | product(range(gpunode_driver_repository_keys | length)) | map('join') | list }}
__gpunode_driver_fabric_manager: >-
  {{ 'auto' if gpunode_driver_fabric_manager == 'auto'
     else gpunode_driver_fabric_manager | bool | ternary('yes', 'no') }}

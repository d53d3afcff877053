---
format: 1
origin: made up, to resemble a workstation whose four GPUs are joined by NVLink bridges, 0 to 2 and 1 to 3
nvidia:
  driver_version: "550.163.01"
  cuda_version: 12040
  gpus:
    - &a6000
      uuid: GPU-f7108e96-f770-4226-b266-aa3bb0cde917
      pci_address: "0000:21:00.0"
      minor: 0
      numa_node: 0
      name: NVIDIA RTX A6000
      pci_device_id: "0x2230"
      compute_capability: "8.6"
      persistence_mode: true
      memory_total_bytes: 51527024640
      memory_reserved_bytes: 0
      memory_used_bytes: 0
      memory_free_bytes: 51527024640
      temperature_celsius: 34
      power_milliwatts: 52000
      sm_clock_mhz: 210
      uncorrected_ecc_errors: 0
      gpu_utilization_percent: 0
      memory_utilization_percent: 0
      pci_class: "0x030000"
      nvlinks_up: 4
      nvlink_count: 4
      nvlink_peers: ["0000:41:00.0", "0000:41:00.0", "0000:41:00.0", "0000:41:00.0"]
    - <<: *a6000
      uuid: GPU-0585a01c-4c7d-4df0-a21a-ef57e4cc4132
      pci_address: "0000:22:00.0"
      minor: 1
      numa_node: 0
      nvlink_peers: ["0000:42:00.0", "0000:42:00.0", "0000:42:00.0", "0000:42:00.0"]
    - <<: *a6000
      uuid: GPU-ef901b93-2a7c-4880-aa37-53915c76f18a
      pci_address: "0000:41:00.0"
      minor: 2
      numa_node: 0
      nvlink_peers: ["0000:21:00.0", "0000:21:00.0", "0000:21:00.0", "0000:21:00.0"]
    - <<: *a6000
      uuid: GPU-54f46a69-10ac-4f00-8389-2dfc254cb864
      pci_address: "0000:42:00.0"
      minor: 3
      numa_node: 0
      nvlink_peers: ["0000:22:00.0", "0000:22:00.0", "0000:22:00.0", "0000:22:00.0"]

---
format: 1
origin: made up, to resemble a two-socket server with sixteen L40S GPUs, four to a PCIe switch
nvidia:
  driver_version: "550.163.01"
  cuda_version: 12040
  gpus:
    - &l40s
      uuid: GPU-960d5a8f-9a65-4aaf-9141-25844d25deb3
      pci_address: "0000:13:00.0"
      minor: 0
      numa_node: 0
      name: NVIDIA L40S
      pci_device_id: "0x26b9"
      compute_capability: "8.9"
      persistence_mode: true
      memory_total_bytes: 48305799168
      memory_reserved_bytes: 0
      memory_used_bytes: 0
      memory_free_bytes: 48305799168
      temperature_celsius: 34
      power_milliwatts: 52000
      sm_clock_mhz: 210
      uncorrected_ecc_errors: 0
      gpu_utilization_percent: 0
      memory_utilization_percent: 0
      pci_bridges: ["0000:10:01.0", "0000:11:00.0", "0000:12:00.0"]
    - <<: *l40s
      uuid: GPU-b52a43ab-ad8d-494a-9892-139600ddb74d
      pci_address: "0000:14:00.0"
      minor: 1
      numa_node: 0
      pci_bridges: ["0000:10:01.0", "0000:11:00.0", "0000:12:01.0"]
    - <<: *l40s
      uuid: GPU-5af84e6b-4f59-4727-90e6-d8e6568068b9
      pci_address: "0000:15:00.0"
      minor: 2
      numa_node: 0
      pci_bridges: ["0000:10:01.0", "0000:11:00.0", "0000:12:02.0"]
    - <<: *l40s
      uuid: GPU-b2489191-7b12-4dc5-8e5a-3a26d18a669a
      pci_address: "0000:16:00.0"
      minor: 3
      numa_node: 0
      pci_bridges: ["0000:10:01.0", "0000:11:00.0", "0000:12:03.0"]
    - <<: *l40s
      uuid: GPU-78f845f5-7b31-40df-af4d-4c8650d7d13f
      pci_address: "0000:43:00.0"
      minor: 4
      numa_node: 0
      pci_bridges: ["0000:40:01.0", "0000:41:00.0", "0000:42:00.0"]
    - <<: *l40s
      uuid: GPU-419521fe-0e97-4cf3-ad16-34b4b4653252
      pci_address: "0000:44:00.0"
      minor: 5
      numa_node: 0
      pci_bridges: ["0000:40:01.0", "0000:41:00.0", "0000:42:01.0"]
    - <<: *l40s
      uuid: GPU-f3001cee-05da-4467-b063-13fff9a01fe8
      pci_address: "0000:45:00.0"
      minor: 6
      numa_node: 0
      pci_bridges: ["0000:40:01.0", "0000:41:00.0", "0000:42:02.0"]
    - <<: *l40s
      uuid: GPU-677fd139-d84a-4d3a-9b8e-8fb2bff29101
      pci_address: "0000:46:00.0"
      minor: 7
      numa_node: 0
      pci_bridges: ["0000:40:01.0", "0000:41:00.0", "0000:42:03.0"]
    - <<: *l40s
      uuid: GPU-6b384309-c9a9-47a6-8c8f-95ef04a012e8
      pci_address: "0000:73:00.0"
      minor: 8
      numa_node: 1
      pci_bridges: ["0000:70:01.0", "0000:71:00.0", "0000:72:00.0"]
    - <<: *l40s
      uuid: GPU-d75b1e24-9419-4f4d-a059-7bdc5dbe4409
      pci_address: "0000:74:00.0"
      minor: 9
      numa_node: 1
      pci_bridges: ["0000:70:01.0", "0000:71:00.0", "0000:72:01.0"]
    - <<: *l40s
      uuid: GPU-b52fa53c-0bf6-4ef7-b3ec-28d00252f615
      pci_address: "0000:75:00.0"
      minor: 10
      numa_node: 1
      pci_bridges: ["0000:70:01.0", "0000:71:00.0", "0000:72:02.0"]
    - <<: *l40s
      uuid: GPU-f453324e-f486-4b73-9fab-a8272e50bd4e
      pci_address: "0000:76:00.0"
      minor: 11
      numa_node: 1
      pci_bridges: ["0000:70:01.0", "0000:71:00.0", "0000:72:03.0"]
    - <<: *l40s
      uuid: GPU-3eff8b3f-c177-4113-9e78-2196324f3e81
      pci_address: "0000:a3:00.0"
      minor: 12
      numa_node: 1
      pci_bridges: ["0000:a0:01.0", "0000:a1:00.0", "0000:a2:00.0"]
    - <<: *l40s
      uuid: GPU-76531737-f129-48c6-91ca-4dc4edfde416
      pci_address: "0000:a4:00.0"
      minor: 13
      numa_node: 1
      pci_bridges: ["0000:a0:01.0", "0000:a1:00.0", "0000:a2:01.0"]
    - <<: *l40s
      uuid: GPU-e488b6c8-5ad3-4a32-8332-f05a58296818
      pci_address: "0000:a5:00.0"
      minor: 14
      numa_node: 1
      pci_bridges: ["0000:a0:01.0", "0000:a1:00.0", "0000:a2:02.0"]
    - <<: *l40s
      uuid: GPU-767d5274-c68d-4b5d-803a-960a8652dbd0
      pci_address: "0000:a6:00.0"
      minor: 15
      numa_node: 1
      pci_bridges: ["0000:a0:01.0", "0000:a1:00.0", "0000:a2:03.0"]

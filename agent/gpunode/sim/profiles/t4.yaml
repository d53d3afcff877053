---
format: 1
origin: made up, to resemble a virtual machine with one busy T4 and no NUMA information
nvidia:
  driver_version: "550.163.01"
  cuda_version: 12040
  gpus:
    - uuid: GPU-2217bead-dbc4-46cb-8e81-973e0becd7b0
      pci_address: "0000:00:1e.0"
      name: Tesla T4
      minor: 0
      compute_capability: "7.5"
      pci_device_id: "0x1eb8"
      pci_class: "0x030200"
      memory_total_bytes: 16106127360
      memory_reserved_bytes: 465567744
      memory_used_bytes: 4294967296
      memory_free_bytes: 11345592320
      temperature_celsius: 58
      power_milliwatts: 61250
      gpu_utilization_percent: 83
      memory_utilization_percent: 41
      sm_clock_mhz: 1590
      memory_clock_mhz: 5000
      persistence_mode: true
      clock_event_reasons: 4
      uncorrected_ecc_errors: 0
      retired_pages: 0
      retirement_pending: false
      pcie_width: 8
      pcie_max_width: 16
      pcie_slot_width: 8
      pcie_generation: 3
      meters: {energy_millijoules: 5200000000, encoder_percent: 12, decoder_percent: 30, pcie_replays: 2}

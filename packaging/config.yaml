---
# Every key is optional, and the values shown are the defaults. See gpunode(8).
# A configuration file for NVIDIA's device plugin also works here, without changes.
# After editing, run: gpunode config check && systemctl reload gpunode

# log_level: info
# shadow: false
# poll_interval_seconds: 5
# health:
#   expected_gpus: 0
#   hold_seconds: 15
#   withdraw_all: false
#   rules: []
# mig_strategy: none
# pools: []
# injection:
#   strategies: [auto]
# metrics:
#   enabled: true
#   listen: ":9400"
#   allow: []
# node:
#   enabled: true

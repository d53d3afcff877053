---
argument_specs:
  main:
    short_description: Lock, cordon, drain, verify and uncordon each node around a rollout
    options:
      gpunode_fleet_failure_budget:
        description: How many nodes may fail. After more failures than this, or one of the canary, no further batch begins.
        type: int
        default: 0
      gpunode_fleet_drain_timeout:
        description: Seconds to wait for a node's pods and their disruption budgets.
        type: int
        default: 1800
      gpunode_fleet_drain_force:
        description: Also evict pods that have no controller, or data in an emptyDir on disk.
        type: bool
        default: false
      gpunode_fleet_break_lock:
        description: Take a node's lock from a run on another controller. Use it only if you know that run to be dead.
        type: bool
        default: false
      gpunode_fleet_node_name:
        description: The Node's name. When empty, it is found as the agent finds it.
        type: str
        default: ""

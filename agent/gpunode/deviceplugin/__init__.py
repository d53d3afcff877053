"""The device plugin, which advertises the snapshot's resources to kubelet.

`manager` runs an `endpoint` for each resource, which registers with kubelet. `service` answers
kubelet's calls with the messages from `responses`, over the gRPC server in `wire`. `conflicts`
detects other plugins for the same GPUs, and `metrics` records each Allocate. `hold` keeps pods from
failing when kubelet starts, and `handover` when the agent restarts.
"""

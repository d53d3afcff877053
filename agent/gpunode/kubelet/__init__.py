"""Finds kubelet, and tracks which devices it has allocated to which pods.

`allocations` has the AllocationTracker, which the rest of gpunode asks. Its provider for device
plugins is `device_manager`, which combines `checkpoint` and `pod_resources` through `merging`.
`discovery` finds the host's kubelet, with the help of `layouts` and `settings`.
"""

# This path is fixed in kubelet: --root-dir does not move it. gpunode never creates it, because some
# distributions put a symlink at /var/lib/kubelet, but only if nothing is there yet.
PLUGIN_DIRECTORY = "/var/lib/kubelet/device-plugins"

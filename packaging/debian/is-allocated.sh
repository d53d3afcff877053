# Succeeds if a device may be allocated to a pod. If kubelet has no checkpoint, this goes by the
# agent's last record of the allocations.
is_allocated() {
    checkpoint=/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint
    if grep -qs PodDeviceEntries $checkpoint; then
        grep -qs PodUID $checkpoint
    else
        grep -qs device_id /run/gpunode/allocations.json
    fi
}

"""The lab: a Debian VM with containerd and kubelet, and a control plane beside it on loopback."""

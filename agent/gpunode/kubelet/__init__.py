"""What kubelet says about devices, and the tracker that knows which pod holds which GPU."""

# Fixed in kubelet: --root-dir does not move it. Kubelet creates it and we never do, because
# some distributions put a link at /var/lib/kubelet, but only if nothing is there yet.
PLUGIN_DIRECTORY = "/var/lib/kubelet/device-plugins"

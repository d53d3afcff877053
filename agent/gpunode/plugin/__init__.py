"""The kubelet device plugin."""

# Fixed in kubelet: --root-dir does not move it. Kubelet creates it and we never do, because
# some distributions put a link at /var/lib/kubelet, but only if nothing is there yet.
PLUGIN_DIRECTORY = "/var/lib/kubelet/device-plugins"

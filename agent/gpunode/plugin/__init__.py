"""The kubelet device plugin."""

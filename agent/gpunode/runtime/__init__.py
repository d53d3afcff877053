"""The container runtime that kubelet uses: finding, checking and editing it."""

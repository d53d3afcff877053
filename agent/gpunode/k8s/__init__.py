"""The Kubernetes API: a client, credentials, label selectors, the drain and the node lock.

The agent updates its own Node through `client`, with kubelet's `credentials`. `drain` and
`node_lock` use the interface in `api`, which `kubectl_api` implements for the user and
`kubelet_api` for a host.
"""

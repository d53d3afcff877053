"""The Kubernetes API: a client, credentials, label selectors, the drain and the node lock."""

"""Publishes the snapshot on this host's Kubernetes Node, as labels, a condition and Events.

`publisher` decides when to update the Node and `sync` does it. `event_recorder` sends the Events,
`watcher` follows changes to the Node, and `reset` undoes everything.
"""

"""Walks the chain from PCI to the Node, and changes nothing."""

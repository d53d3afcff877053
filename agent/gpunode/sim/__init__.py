"""Simulated GPU hosts and a stand-in kubelet. Only the entry points import this."""

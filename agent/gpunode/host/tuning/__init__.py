"""Kernel modules and limits, now and at boot."""

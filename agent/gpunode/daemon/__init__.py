"""Wiring: runs the parts, supervises them and speaks to systemd and the command line."""

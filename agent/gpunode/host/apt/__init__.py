"""Debian packages, through the host's own apt and dpkg."""

"""Installs NVIDIA's driver as one pinned set of Debian packages."""

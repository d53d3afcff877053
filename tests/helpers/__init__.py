"""Shared by several test directories."""

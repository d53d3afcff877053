"""Marks a package, so that mypy can tell each action plugin from the module of the same name."""

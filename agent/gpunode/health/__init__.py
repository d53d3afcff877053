"""Judges what the sources observed, and remembers it. Only `store` touches the outside world."""

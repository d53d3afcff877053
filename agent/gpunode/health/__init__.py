"""Pure functions that judge what the sources observed."""

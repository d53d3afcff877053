"""The configuration file: its schema, its reader, and NVIDIA's formats."""

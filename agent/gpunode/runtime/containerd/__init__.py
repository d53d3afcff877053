"""Reads and edits containerd's configuration.

`files` loads the files, `effective` asks containerd what they amount to, and `editing` edits them.
"""

"""Reads and edits containerd's configuration.

`files` loads the files, and `effective` asks containerd what they amount to. `editing` makes an
edit, and `verification` checks with containerd that it has exactly the intended effect.
"""

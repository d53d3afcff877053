"""containerd's configuration: its files, what they amount to, and edits that come with proof."""

"""The CDI hook that adds the host's driver libraries to a container's ld cache.

`main` is the entry point, `ld_cache` edits the cache, and `compat` decides whether the image's
forward compatibility libraries should be used instead of the host's.

The runtime runs the hook as root, on files that the image's author chose. It therefore runs no
program, and accesses those files only through `rootfs.RootFs`. It runs at the start of every GPU
container, from a copy that remains after the package is removed. It therefore imports only its own
modules and a few from the standard library.
"""

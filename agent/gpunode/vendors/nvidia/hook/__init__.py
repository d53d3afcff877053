"""The CDI hook that enters the host's driver in a container's ld cache.

The runtime runs it as root, on files that the image's author chose. It therefore runs no program,
and reaches those files only through `rootfs.RootFs`. It runs from a copy that outlasts the package,
and at the start of every GPU container, so it imports only the standard library and its own
modules, and few of those.
"""

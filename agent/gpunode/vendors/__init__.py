"""Everything that is specific to a GPU vendor, with one folder for each.

The rest of gpunode reaches a vendor only through the interfaces in `interface`, and gets the
vendors from `registry`. The other modules here are shared by all vendors: `pacing` and `starvation`
by their sources, `checks` by their diagnostics, and `installation` by `gpunode driver`.

To add a vendor, create a folder with a subclass of `interface.Vendor`, and add that class to
`registry.VENDORS`. `amd` is the smaller example. A vendor leaves out the optional interfaces that
it does not support. Add the names of its own DaemonSets to `daemonsets`, so that the doctor and a
migration recognise them.
"""

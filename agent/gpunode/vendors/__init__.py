"""Everything that is specific to a GPU vendor, with one folder for each.

The rest of gpunode reaches a vendor only through the interfaces in `interface`, and gets the
vendors from `registry`. The other modules here are shared by all vendors: `pacing` and `starvation`
by their sources, `checks` by their diagnostics, and `installation` by `gpunode driver`.
`operators` describes the vendors' Kubernetes operators, for a migration away from them.

docs/internals/extending.md says how to add a vendor.
"""

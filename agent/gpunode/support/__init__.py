"""What a user collects for a support case.

`who` and `usage` produce the report of `gpunode who`. `evidence` lists the host's files for the
support bundle, and `archive` collects and packs them.
"""

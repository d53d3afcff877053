---
argument_specs:
  main:
    short_description: Examine the host, and refuse an unfit one before anything is changed
    options:
      gpunode_preflight_allow_unsupported:
        description: Go on with a distribution that gpunode does not support. Every role heeds it.
        type: bool
        default: false
      gpunode_preflight_ignore:
        description: Ids of the doctor's findings that shall not stop any role.
        type: list
        elements: str
        default: []

---
argument_specs:
  main:
    short_description: Check the host, and stop before any change if installing would do harm
    options:
      gpunode_preflight_allow_unsupported:
        description: Continue on a distribution that gpunode does not support. It applies to every role.
        type: bool
        default: false
      gpunode_preflight_ignore:
        description: Ids of the doctor's findings that must not stop any role.
        type: list
        elements: str
        default: []

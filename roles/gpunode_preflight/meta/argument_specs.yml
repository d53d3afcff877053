---
argument_specs:
  main:
    short_description: Refuse an unsupported host before anything is changed
    options:
      gpunode_preflight_allow_unsupported:
        description: Go on with a distribution that gpunode does not support.
        type: bool
        default: false

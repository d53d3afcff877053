"""Works out what would change if the agent replaced another device plugin.

`preview` builds the agent's report for `gpunode diff`, from `devices` and `responses`.
`labels_and_metrics` adds what the command compares itself, and `adoption` finds the settings for
`gpunode adopt`.
"""

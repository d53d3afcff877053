"""Works out what would change if the agent replaced another device plugin.

`preview` builds the agent's report for `gpunode diff`, from `devices` and `responses`.
`labels_and_metrics` adds what the command compares itself. For `gpunode adopt`, `adoption` finds
the settings and `adopted_file` writes them.
"""

"""The admission hold, which keeps a starting kubelet from admitting pods until it has our lists.

Kubelet fails a pod whose devices are not Healthy when it admits that pod again, and does not wait
for any plugin. A file lease makes it wait, in the `open` call of a file that it reads at its start.

`files` chooses those files. `holder` is the process that takes the leases, with `lease`.
`controller` tells it when kubelet may go on, with the help of `sync_loop`. `agent_restart` keeps
the agent from exiting in the middle of a hold.
"""

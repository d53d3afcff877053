"""The agent: builds its tasks, supervises them, and talks to systemd and the command line.

Start with `agent`. `pipeline` produces the snapshots, `consumers` lists what reads them, and
`control` serves the sockets that the `gpunode` command uses.
"""

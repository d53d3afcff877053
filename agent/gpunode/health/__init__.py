"""Decides which GPUs are healthy, and remembers their faults in the ledger.

The path of an Xid, from the kernel's log to the snapshot:

1. `pollers.KernelLogPoller` reads the message, and the vendor's `Source.read_log` turns it into a
   HardwareEvent with a code such as `xid.79`.
2. `monitor.HealthMonitor.report_events` queues the event in a `dedup.EventDeduplicator`, because
   the driver reports the same Xid too. An event that can withdraw a GPU is applied at once.
3. `HealthMonitor.update_ledger` passes the queue to `updates.apply_events`, which finds the
   GPU's record (`identity`) and adds a HistoryEvent (`history`).
4. `gpu_state.apply_event` looks up the code in `rules`. If the rule withdraws the GPU, it adds an
   ActiveFault to the record (`ledger`).
5. `store.LedgerWriter.save` stores the new ledger.
6. `snapshot.build_snapshot` turns each active fault into a Verdict (`messages`) and sets
   `Gpu.fault`. The monitor publishes the snapshot, and `resources` marks the devices Unhealthy.

A poll takes the same path, from `pollers.SourcePoller` through `HealthMonitor.report_poll` and
`updates.apply_poll` to `gpu_state.apply_poll`. There `readings` decides what is wrong, and
`recovery` decides which faults have ended. `outages` recognises a failure of the whole host.

`manual` has the updates for quarantine, release, pause and resume. Only `pollers`, `monitor`,
`store` and `attribution` wait or do I/O. The other modules are pure functions and values.
"""

"""The health rules for NVIDIA's GPUs: what each Xid or reading means, and what to do about it.

An Xid's action is the first step that NVIDIA's Xid catalogue gives for it. Its meaning is also the
`err_msg` label of DCGM_FI_DEV_XID_ERRORS.
"""

from gpunode.model import Action, Blame, Rule, Withdrawal, problem_ids

APPLICATION, GPU, LINK, DRIVER = Blame.APPLICATION, Blame.GPU, Blame.LINK, Blame.DRIVER
HOST, UNKNOWN = Blame.HOST, Blame.UNKNOWN
# Each of these is an action for the user, and how long the GPU is withdrawn.
NOTHING = Action.NONE, Withdrawal.NEVER
RESTART_JOB = Action.RESTART_JOB, Withdrawal.NEVER
WAIT = Action.NONE, Withdrawal.WHILE_SEEN
RESET_WHEN_IDLE = Action.RESET, Withdrawal.NEVER
RESET = Action.RESET, Withdrawal.UNTIL_PROOF
REBOOT = Action.REBOOT, Withdrawal.UNTIL_PROOF
REPLACE = Action.REPLACE, Withdrawal.UNTIL_RELEASE

SEE_CATALOGUE = "Look up its number in NVIDIA's Xid catalogue."
REPORT_TO_VENDOR = "Report it to the vendor, with a support bundle from `gpunode bundle`."
WITH_XID_48 = "The driver also reports Xid 48."
FATAL_SXIDS = (10003, 12020, 22003, 22011, *range(23001, 23018))

XIDS = (
    Rule("xid.13", "graphics engine exception", APPLICATION, *RESTART_JOB),
    Rule("xid.31", "memory page fault", APPLICATION, *RESTART_JOB),
    Rule("xid.32", "invalid command stream", APPLICATION, *RESTART_JOB),
    Rule("xid.43", "a channel was stopped", APPLICATION, *NOTHING),
    Rule("xid.45", "clean-up after a kill or another Xid", APPLICATION, *NOTHING),
    Rule("xid.46", "the GPU timed out", GPU, *RESET),
    Rule("xid.48", "uncorrectable ECC error", GPU, *RESET),
    Rule("xid.54", "auxiliary power is not connected", HOST, *REBOOT, "Check the GPU's cables."),
    Rule("xid.62", "a micro-controller halted", GPU, *RESET, affects_whole_gpu=True),
    Rule("xid.63", "a memory row or page was marked for remapping", GPU, *NOTHING),
    Rule("xid.64", "remapping a memory row or page failed", GPU, *RESET),
    Rule("xid.68", "video decoder error", APPLICATION, *RESTART_JOB),
    Rule("xid.69", "invalid graphics command", APPLICATION, *RESTART_JOB),
    Rule("xid.74", "NVLink error", LINK, *RESET),
    Rule("xid.79", "the GPU has fallen off the bus", GPU, *REBOOT, affects_whole_gpu=True),
    Rule("xid.92", "many corrected ECC errors", GPU, *NOTHING),
    Rule("xid.94", "contained ECC error", GPU, *RESTART_JOB),
    Rule("xid.95", "uncontained ECC error", GPU, *RESET, affects_whole_gpu=True),
    Rule("xid.109", "a context switch timed out", UNKNOWN, *RESET),
    Rule("xid.110", "security fault", GPU, *RESET),
    Rule("xid.119", "the GPU's firmware (GSP) timed out", DRIVER, *RESET, affects_whole_gpu=True),
    Rule("xid.120", "error in the GPU's firmware (GSP)", DRIVER, *RESET, affects_whole_gpu=True),
    Rule("xid.121", "corrected error on the chip-to-chip link", LINK, *NOTHING),
    Rule("xid.136", "link training failed", GPU, *RESET),
    Rule("xid.137", "NVLink privilege error", APPLICATION, *NOTHING),
    Rule("xid.140", "unrecovered ECC error", GPU, *RESET, affects_whole_gpu=True),
    Rule("xid.143", "the GPU failed to initialise", GPU, *RESET),
    *(Rule(f"xid.{number}", "NVLink 5 error", LINK, *NOTHING) for number in range(144, 151)),
    Rule("xid.154", "the driver's recovery action changed", DRIVER, *NOTHING),
    Rule("xid.155", "NVLink error raised by software", LINK, *RESET),
    Rule("xid.156", "a resource was retired", GPU, *RESET),
    Rule("xid.157", "retiring a resource failed", GPU, *NOTHING, REPORT_TO_VENDOR),
    Rule("xid.158", "the GPU timed out and cannot recover", GPU, *RESET),
    Rule("xid.161", "retiring a memory channel failed", GPU, *NOTHING, REPORT_TO_VENDOR),
    Rule("xid.171", "uncorrectable ECC error in DRAM", GPU, *NOTHING, WITH_XID_48),
    Rule("xid.172", "uncorrectable ECC error in SRAM", GPU, *NOTHING, WITH_XID_48),
    Rule("xid.*", "an Xid that has no rule", UNKNOWN, *NOTHING, SEE_CATALOGUE),
    *(
        Rule(f"sxid.{n}", "an NVSwitch error stopped the fabric", LINK, *REBOOT)
        for n in FATAL_SXIDS
    ),
    Rule("sxid.*", "NVSwitch error", LINK, *NOTHING, "Any affected GPU reports its own Xid."),
)

OTHER_RULES = (
    Rule(
        "gpu.init_failed",
        "the driver could not initialise the GPU",
        GPU,
        Action.REBOOT,
        Withdrawal.WHILE_SEEN,
    ),
    Rule("gpu.reset_required", "NVML cannot use the GPU until it is reset", GPU, *RESET),
    Rule(
        "gpu.readings_fail",
        "some NVML calls fail, so their readings are not monitored",
        DRIVER,
        *NOTHING,
        "Look for NVRM lines in `journalctl -k`.",
        polls=3,
    ),
    Rule("recovery.reset", "the driver asks for a reset", GPU, *RESET, proves_reset=True),
    Rule("recovery.reboot", "the driver asks for a reboot", DRIVER, *REBOOT),
    Rule("recovery.stop_peer_traffic", "the driver asks for peer traffic to stop", LINK, *WAIT),
    Rule(
        "recovery.imex",
        "the driver asks for the IMEX domain to be recovered",
        LINK,
        *NOTHING,
        "Restart nvidia-imex on the domain's nodes.",
    ),
    Rule(
        "recovery.unknown",
        "the driver asks for a recovery action that gpunode does not know",
        UNKNOWN,
        *NOTHING,
        "Run `nvidia-smi --query` to see which action it is.",
    ),
    # The count also rises for contained errors. Waiting for a second poll gives their Xid 94 time
    # to arrive.
    Rule(
        "memory.uncorrected", "uncorrectable ECC errors", GPU, *RESET, polls=2, excused_by="xid.94"
    ),
    Rule("memory.remap_pending", "a bad memory row awaits remapping", GPU, *RESET_WHEN_IDLE),
    Rule("memory.retirement_pending", "a bad memory page awaits retirement", GPU, *RESET_WHEN_IDLE),
    Rule("memory.remap_failed", "a bad memory row could not be remapped", GPU, *REPLACE),
    Rule("memory.sram_worn", "SRAM errors have passed the threshold for an RMA", GPU, *REPLACE),
    Rule("memory.unrepairable", "the driver reports memory that cannot be repaired", GPU, *REPLACE),
    Rule(
        "memory.many_retired",
        "the GPU is close to its limit of retired memory pages",
        GPU,
        Action.REPLACE,
    ),
    Rule(
        problem_ids.FABRIC_NOT_READY,
        "the GPU has not joined the NVSwitch fabric",
        HOST,
        *WAIT,
        "`gpunode doctor` says what to check, on this host or on the NVLink switch trays.",
    ),
    Rule(
        "fabric.degraded",
        "the fabric is unhealthy or has lost capacity",
        LINK,
        *NOTHING,
        "Read Fabric Manager's log. On GB200 and GB300 it is on the rack's NVLink switch trays.",
        polls=3,
    ),
    Rule("nvlink.fatal", "fatal NVLink 5 error", LINK, *RESET),
    Rule(
        "nvlink.down",
        "fewer NVLinks are up than expected",
        LINK,
        *NOTHING,
        "Check the GPU's peers and NVLink bridges. If this is intended, run `gpunode release` to "
        "accept it.",
        polls=3,
    ),
)

RULES = (*XIDS, *OTHER_RULES)

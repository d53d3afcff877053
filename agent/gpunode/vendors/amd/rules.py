"""The health rules for AMD's GPUs."""

from gpunode.model import Action, Blame, Rule, Withdrawal

WAIT = Action.NONE, Withdrawal.WHILE_SEEN
REBOOT = Action.REBOOT, Withdrawal.UNTIL_PROOF
REPLACE = Action.REPLACE, Withdrawal.UNTIL_RELEASE

RULES = (
    Rule("gpu.unbound", "amdgpu is not bound to the GPU", Blame.DRIVER, *WAIT, fixed=True),
    Rule("gpu.no_compute", "KFD does not list the GPU", Blame.DRIVER, *WAIT, fixed=True),
    # The driver keeps its counts until it is loaded again, so a GPU reset does not clear them.
    Rule("ras.uncorrected", "uncorrectable errors", Blame.GPU, *REBOOT),
    Rule("ras.pages_pending", "bad pages wait to be retired", Blame.GPU, Action.RESET),
    # This withdraws nothing, since some kernels report it for every page that they have retired.
    Rule("ras.pages_failed", "bad pages are not shown as retired", Blame.GPU),
    Rule("ras.page_limit", "the GPU has too many bad pages", Blame.GPU, *REPLACE),
    # Only the first GPU to take the interrupt logs it, and the error may be another's.
    Rule(
        "ras.fatal_interrupt",
        "a GPU of this host had a fatal hardware error",
        Blame.UNKNOWN,
        Action.RESTART_JOB,
        advice="A reset follows, and `ras.uncorrected` names the GPU that had the error.",
    ),
    # A job can cause a timeout. If the GPU is then reset, the reset is logged as its own event.
    Rule("amdgpu.ring_timeout", "work on a ring timed out", Blame.UNKNOWN, Action.RESTART_JOB),
    Rule("amdgpu.reset", "the driver is resetting the GPU", Blame.UNKNOWN, *WAIT),
    Rule("amdgpu.reset_failed", "a reset failed", Blame.GPU, *REBOOT),
    Rule("amdgpu.resume_failed", "the GPU did not wake from power saving", Blame.GPU, *REBOOT),
    Rule("amdgpu.lost", "the GPU has fallen off the bus", Blame.GPU, *REBOOT),
    # `gpu.unbound` withdraws such a GPU for as long as the driver is not bound to it.
    Rule("amdgpu.init_failed", "the driver could not start the GPU", Blame.DRIVER),
)

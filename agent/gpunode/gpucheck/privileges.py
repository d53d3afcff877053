"""Gives up capabilities, for this process and all that it starts.

As root, NVIDIA's libraries load modules and create device nodes by themselves. For other users
they run the setuid nvidia-modprobe.
"""

import ctypes
import os

CAP_SYS_MODULE, CAP_SYS_ADMIN, CAP_MKNOD = 16, 21, 27
PR_CAPBSET_DROP, PR_SET_NO_NEW_PRIVS = 24, 38
CAPABILITY_VERSION_3 = 0x20080522


def give_up(*capabilities: int) -> None:
    """Drops these for good, or raises OSError. It must be called before any thread starts."""
    libc = ctypes.CDLL(None, use_errno=True)

    def prctl(option: int, value: int) -> int:
        return int(libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))

    header = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3, 0)
    # The effective, permitted and inheritable sets of capabilities 0 to 31, then of the rest.
    sets = (ctypes.c_uint32 * 6)()
    _check(prctl(PR_SET_NO_NEW_PRIVS, 1))
    _check(libc.capget(header, sets))
    for capability in capabilities:
        # This needs CAP_SETPCAP. Where it fails, no_new_privs keeps the capability from returning.
        prctl(PR_CAPBSET_DROP, capability)
        for position in range(3):
            sets[position] &= ~(1 << capability)
    _check(libc.capset(header, sets))


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

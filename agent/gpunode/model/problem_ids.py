"""The registry of problem ids, from which the troubleshooting page is generated.

Ids are stable, since they appear in users' alerts, journal queries and role variables. The code
of a health rule, such as `xid.79`, is also reported as a problem id. The rule tables define and
document those codes, so one is listed here only if it is also reported without its rule's text.
"""

from enum import Enum
from typing import NamedTuple, NewType


class Stage(str, Enum):
    """The stages that the doctor checks, in order from the card to the pod, then the next boot."""

    PCI = "pci"
    MODULE = "module"
    LIBRARY = "library"
    DEVICES = "devices"
    FABRIC = "fabric"
    LIMITS = "limits"
    RUNTIME = "runtime"
    AGENT = "agent"
    KUBELET = "kubelet"
    NODE = "node"
    REBOOT = "reboot"


ProblemId = NewType("ProblemId", str)


class ProblemType(NamedTuple):
    """The stage of a problem id, with its meaning and its fix as Markdown for a user."""

    stage: Stage
    meaning: str
    fix: str


PROBLEMS: dict[str, ProblemType] = {}

# The stage at which the doctor shows a problem of the running agent, by the first part of its id.
# The role gpunode_driver refuses a host with a fault at a stage up to FABRIC. So a fault that a
# playbook may have been run to correct, such as `mig.unlike`, must not have one of those.
_PREFIX_STAGES = {
    "pcie": Stage.PCI,
    "driver": Stage.LIBRARY,
    "gpu": Stage.LIBRARY,
    "xid": Stage.LIBRARY,
    "memory": Stage.LIBRARY,
    "recovery": Stage.LIBRARY,
    "ras": Stage.LIBRARY,
    "amdgpu": Stage.LIBRARY,
    "devices": Stage.DEVICES,
    "fabric": Stage.FABRIC,
    "nvlink": Stage.FABRIC,
    "sxid": Stage.FABRIC,
    "limits": Stage.LIMITS,
    "kubelet": Stage.KUBELET,
}


def stage_of(problem_id: str) -> Stage:
    """Returns the stage of a registered id, and for any other id the stage of its prefix."""
    return PROBLEMS[problem_id].stage if problem_id in PROBLEMS else stage_of_prefix(problem_id)


def stage_of_prefix(problem_id: str) -> Stage:
    return _PREFIX_STAGES.get(problem_id.partition(".")[0], Stage.AGENT)


def _define(problem_id: str, stage: Stage, meaning: str, fix: str) -> ProblemId:
    PROBLEMS[problem_id] = ProblemType(stage, meaning, fix)
    return ProblemId(problem_id)


# Text that several ids share.

_NEXT_KERNEL = (
    "The next kernel is the one that GRUB will choose, taking `grub-reboot` into account, or "
    "without GRUB the newest in `/boot`."
)
_INSTALL_HEADERS = (
    "Run `apt install linux-headers-RELEASE && dkms autoinstall -k RELEASE`, with the kernel "
    "release that the message names."
)
_BUILD_MODULE = (
    "Run `dkms autoinstall -k RELEASE`, with the release of the kernel that needs the module."
)
_INSTALL_FIRMWARE = "Run `gpunode driver install`."
_ENABLE_MODULE = (
    "Remove the rule from the place that the message names. If amdgpu is disabled by `nomodeset` "
    "or `amdgpu.modeset=0`, remove that from `/etc/default/grub` and run `update-grub`."
)
_ENROL_KEY = (
    "Enrol the signing key with `mokutil --import KEY`, then reboot and confirm at the console. "
    "The key is `/var/lib/shim-signed/mok/MOK.der` if that exists, and otherwise "
    "`/var/lib/dkms/mok.pub`."
)
_SIGN_MODULE = f"Reinstall the DKMS package to sign the module. {_ENROL_KEY}"
_CHANGE_FLAVOUR = (
    "Run `gpunode driver install --version VERSION --flavour FLAVOUR`. Kepler to Volta need "
    "`proprietary`. Grace Hopper and Blackwell need `open`."
)
_INSTALL_OLDER_BRANCH = (
    "Install an older branch with `gpunode driver install --version BRANCH`. The last branch is "
    "470 for Kepler, and 580 for Maxwell to Volta."
)
_INSTALL_NEWER_BRANCH = (
    "Install a newer branch with `gpunode driver install --version BRANCH`. The message names the "
    "first branch that supports the GPU."
)
_ADD_GROUP = (
    "Add the group ID in the message to the `securityContext.supplementalGroups` of such pods."
)
_INSTALL_FABRIC_MANAGER = (
    "Run `gpunode driver install --version VERSION --fabric-manager yes`, with the version of the "
    "loaded driver."
)

# The PCI bus.

HARDWARE_ABSENT = _define(
    "hardware.absent",
    Stage.PCI,
    "No supported GPU is on the PCI bus, or all of them are bound to vfio-pci for virtual "
    "machines. This is a warning.",
    "If this host should have GPUs, look for them with `lspci -k`.",
)
HARDWARE_TOO_FEW = _define(
    "hardware.too_few",
    Stage.PCI,
    "The PCI bus has fewer GPUs than the doctor was told to expect. A card may be unpowered, "
    "badly seated or off the bus. This is a fault, or a warning if GPUs that are passed through "
    "to virtual machines make up the number.",
    "Check `lspci -nnk` and `journalctl -k --grep 'fallen off|AER'`. Then drain the node and do a "
    "cold power cycle.",
)
HARDWARE_PASSED_THROUGH = _define(
    "hardware.passed_through",
    Stage.PCI,
    "A GPU is bound to vfio-pci for virtual machines, so gpunode leaves it alone and does not "
    "count it. This is a note.",
    "No action is needed. To use the GPU on this host, run `driverctl unset-override ADDRESS`.",
)
HARDWARE_UNSEEN = _define(
    "hardware.unseen",
    Stage.PCI,
    "The doctor cannot read the PCI bus in sysfs, so it cannot see a GPU that the driver has "
    "lost. Its severity is `unchecked`.",
    "Run gpunode on the host itself, with `/sys` mounted.",
)

# The module of the running kernel.

DRIVER_MODULE_MISSING = _define(
    "driver.module_missing",
    Stage.MODULE,
    "From the agent: the GPUs' kernel module is not loaded. From the doctor: the module is not "
    "installed for the running kernel, and for NVIDIA, DKMS has no source for it. This is a fault.",
    "Install the driver. With the playbooks, set `gpunode_driver_mode: manage`. On a host that has "
    "gpunode, run `gpunode driver install`, adding `--version VERSION` for NVIDIA. If the driver "
    "is installed, `gpunode doctor` and `gpunode prepare` say why it does not load. The agent "
    "notices the module once it is loaded.",
)
DRIVER_MODULE_UNLOADED = _define(
    "driver.module_unloaded",
    Stage.MODULE,
    "The GPU's kernel module is installed and appears loadable, but it is not loaded. This is a "
    "fault.",
    "Run `gpunode prepare`.",
)
DRIVER_HEADERS_MISSING = _define(
    "driver.headers_missing",
    Stage.MODULE,
    "The running kernel has no nvidia module. DKMS has the source, but lacks the kernel's headers "
    "to build it with. This is a fault.",
    _INSTALL_HEADERS,
)
DRIVER_DKMS_UNBUILT = _define(
    "driver.dkms_unbuilt",
    Stage.MODULE,
    "The running kernel has no nvidia module. DKMS has the source and the headers, but has not "
    "built it. This is a fault.",
    _BUILD_MODULE,
)
DRIVER_FIRMWARE_MISSING = _define(
    "driver.firmware_missing",
    Stage.MODULE,
    "The amdgpu module is not loaded, and its firmware is not installed. This is a fault.",
    _INSTALL_FIRMWARE,
)
DRIVER_MODULE_FOREIGN = _define(
    "driver.module_foreign",
    Stage.MODULE,
    "The running kernel's nvidia module file was built for another kernel. This is a fault.",
    _BUILD_MODULE,
)
DRIVER_MODULE_DISABLED = _define(
    "driver.module_disabled",
    Stage.MODULE,
    "A modprobe rule or the kernel's command line forbids loading the GPU's module. This is a "
    "fault.",
    _ENABLE_MODULE,
)
DRIVER_UNSIGNED = _define(
    "driver.unsigned",
    Stage.MODULE,
    "The kernel enforces module signatures, as it does under Secure Boot or lockdown, and the "
    "nvidia module is unsigned. This is a fault.",
    _SIGN_MODULE,
)
DRIVER_KEY_NOT_ENROLLED = _define(
    "driver.key_not_enrolled",
    Stage.MODULE,
    "The kernel enforces module signatures, as it does under Secure Boot or lockdown, and the key "
    "that signed the nvidia module is not enrolled. Keys are compared by name, so the doctor "
    "misses a new key that has the name of an enrolled one. This is a fault.",
    _ENROL_KEY,
)
DRIVER_WRONG_FLAVOUR = _define(
    "driver.wrong_flavour",
    Stage.MODULE,
    "The nvidia module is the open one and a GPU needs the proprietary one, or the reverse. This "
    "is a fault.",
    _CHANGE_FLAVOUR,
)
DRIVER_BRANCH_TOO_NEW = _define(
    "driver.branch_too_new",
    Stage.MODULE,
    "This branch of NVIDIA's driver has dropped support for one of the GPUs. This is a fault.",
    _INSTALL_OLDER_BRANCH,
)
DRIVER_BRANCH_TOO_OLD = _define(
    "driver.branch_too_old",
    Stage.MODULE,
    "This branch of NVIDIA's driver is too old to support one of the GPUs. This is a fault.",
    _INSTALL_NEWER_BRANCH,
)
DRIVER_NOUVEAU = _define(
    "driver.nouveau",
    Stage.MODULE,
    "The nouveau driver is bound to a card, so NVIDIA's module cannot use that card. This is a "
    "fault.",
    "Add `blacklist nouveau` to `/etc/modprobe.d/nouveau.conf` unless it is already blacklisted, "
    "and run `update-initramfs -u -k all`. Then drain the node and reboot.",
)
DRIVER_TOO_OLD = _define(
    "driver.too_old",
    Stage.MODULE,
    "NVIDIA's driver is older than the doctor's `--minimum-driver`. Images built for a newer CUDA "
    "do not start on an older driver. This is a fault.",
    "Install a newer driver with `gpunode driver install --version VERSION`.",
)
GPU_UNBOUND = _define(
    "gpu.unbound",
    Stage.MODULE,
    "The amdgpu module is loaded, but is not bound to one of the GPUs. Its firmware may be "
    "missing. This is a fault.",
    "Read `journalctl -k --grep 'amdgpu|kfd'`. If `gpunode doctor` says that the firmware is "
    "missing, run `gpunode driver install`, then drain the node and reboot.",
)
KERNEL_MODULES_UNLOADED = _define(
    "kernel.modules_unloaded",
    Stage.MODULE,
    "A module that the kernel role asked for is neither loaded nor built in. Pod networks, images "
    "and the GPU's driver may depend on it. This is a warning.",
    "Run `gpunode kernel configure`.",
)

# The driver's library, and what it reports about the GPUs.

DRIVER_STARTING = _define(
    "driver.starting",
    Stage.LIBRARY,
    "NVML is slow to initialise, which may take up to 120 s. This is a warning.",
    "Wait. Running nvidia-persistenced makes NVML start quickly.",
)
DRIVER_LIBRARY_MISSING = _define(
    "driver.library_missing",
    Stage.LIBRARY,
    "NVIDIA's management library, `libnvidia-ml.so.1`, is not installed. GPUs are not advertised "
    "without it, even if the module is loaded. This is a fault.",
    "Install `libnvidia-ml1` on Debian, or `nvidia-utils-N-server` on Ubuntu. The agent notices "
    "it without a restart.",
)
DRIVER_MISMATCH = _define(
    "driver.mismatch",
    Stage.LIBRARY,
    "`libnvidia-ml.so.1` and the loaded module differ in version, usually because the driver was "
    "upgraded without a reboot. Running jobs continue, but new ones cannot reach their GPUs. This "
    "is a fault.",
    "Drain the node and reboot.",
)
DRIVER_FAILED = _define(
    "driver.failed",
    Stage.LIBRARY,
    "The driver returns errors, so all of its GPUs are withdrawn. This is a fault.",
    "Look for NVRM or amdgpu lines in `journalctl -k`. The agent keeps trying. If the errors "
    "continue, drain the node and reboot.",
)
DRIVER_HUNG = _define(
    "driver.hung",
    Stage.LIBRARY,
    "The driver does not answer, so all of its GPUs are withdrawn. This is a fault.",
    "Look for NVRM or amdgpu lines in `journalctl -k`. The agent keeps trying, but a hung driver "
    "usually needs you to drain the node and reboot.",
)
DRIVER_NO_ANSWER = _define(
    "driver.no_answer",
    Stage.LIBRARY,
    "NVML did not answer the doctor in time. It is either hung, or slow to start because "
    "persistence mode is off. Its severity is `unchecked`.",
    "Run `gpunode doctor --timeout 120` to tell which. If NVML still does not answer, drain the "
    "node and reboot.",
)
DRIVER_NO_EVENTS = _define(
    "driver.no_events",
    Stage.LIBRARY,
    "NVML does not deliver events, so Xids are known only from the kernel's log. This is a "
    "warning.",
    "No action is needed. The GPUs are advertised as usual.",
)
DRIVER_PERSISTENCE_OFF = _define(
    "driver.persistence_off",
    Stage.LIBRARY,
    "NVML reports that persistence mode is off, whatever the state of nvidia-persistenced's unit. "
    "The driver then shuts down an idle GPU, so jobs start slowly and error counts are lost. This "
    "is a warning.",
    "Run `systemctl enable --now nvidia-persistenced && nvidia-smi --persistence-mode=1`.",
)
GPU_UNREADABLE = _define(
    "gpu.unreadable",
    Stage.LIBRARY,
    "The driver cannot read one GPU. This is a fault.",
    "Look for NVRM or amdgpu lines in `journalctl -k`. If the fault stays, drain the node and "
    "reboot, or reset the GPU if the message says so.",
)
GPU_UNLISTED = _define(
    "gpu.unlisted",
    Stage.LIBRARY,
    "A GPU is on the PCI bus, but NVML does not list it. This is a fault.",
    "Look for NVRM lines in `journalctl -k`. The agent looks for the GPU again after 8 s, and "
    "then at growing intervals of up to an hour.",
)
GPU_IGNORED = _define(
    "gpu.ignored",
    Stage.LIBRARY,
    "The driver does not drive an old display card, or does not list a card that a pool excludes "
    "by its PCI address. The card is neither advertised nor counted. This is a note.",
    "No action is needed.",
)
GPU_DUPLICATE_ID = _define(
    "gpu.duplicate_id",
    Stage.LIBRARY,
    "Several cards report the same UUID, so a job could get the wrong one. All of them are "
    "withdrawn. This is a fault.",
    "Drain the node and reboot. If the fault stays, remove one of the cards or bind it to "
    "vfio-pci.",
)
GPU_UNKNOWN_FAULT = _define(
    "gpu.unknown_fault",
    Stage.LIBRARY,
    "A newer version of gpunode recorded a fault in the ledger that this version cannot read. The "
    "GPU is withdrawn until you release it. This is a fault.",
    "Once you know that the GPU is healthy, run `gpunode release GPU --reason TEXT`.",
)
GPU_UNWATCHED = _define(
    "gpu.unwatched",
    Stage.LIBRARY,
    "NVML is slow to start again, and the GPUs are withdrawn until it has. This is a fault.",
    "Wait. The GPUs return to service automatically.",
)
GPU_MISSING = _define(
    "gpu.missing",
    Stage.LIBRARY,
    "A GPU that was seen before, in this boot or an earlier one, is gone. This is a fault.",
    "Read `journalctl -k`, then drain the node and reboot. If the GPU was removed on purpose, run "
    "`gpunode release GPU --reason TEXT`.",
)
GPU_TOO_FEW = _define(
    "gpu.too_few",
    Stage.LIBRARY,
    "The host has fewer GPUs than `health.expected_gpus`. This is a fault.",
    "Look for the others with `gpunode doctor`, or correct `health.expected_gpus`.",
)
GPU_RECOVERING = _define(
    "gpu.recovering",
    Stage.LIBRARY,
    "A fault has cleared, and the GPU stays withdrawn for a recovery delay in case it comes back. "
    "This is a fault.",
    "Wait. The GPU returns to service if the fault does not recur within the time that the "
    "message gives.",
)
GPU_WITHDRAWN_TOGETHER = _define(
    "gpu.withdrawn_together",
    Stage.LIBRARY,
    "These GPUs are withdrawn because another GPU is out of service, and `health.withdraw_all` or "
    "their pool's `withdraw_all` is set. This is a warning.",
    "Fix the other GPU, which `gpunode status` shows. These GPUs return to service with it.",
)

# The device nodes.

DEVICES_MISSING = _define(
    "devices.missing",
    Stage.DEVICES,
    "A device node that jobs need is absent or has a stale device number. For NVIDIA, it is the "
    "control node, a UVM node, or the node of a GPU or MIG device. CUDA needs UVM even where "
    "`nvidia-smi` works without it. This is a fault.",
    "For NVIDIA, run `gpunode prepare`, which creates the nodes or says why it cannot. AMD's "
    "nodes are created by the kernel when amdgpu loads, and `gpunode doctor` says more.",
)
DEVICES_UNKNOWN = _define(
    "devices.unknown",
    Stage.DEVICES,
    "The driver does not say which device node belongs to a GPU, either through NVML or in "
    "`/proc`. This is a fault.",
    "Look for NVRM lines in `journalctl -k`.",
)
DEVICES_PREPARE_FAILED = _define(
    "devices.prepare_failed",
    Stage.DEVICES,
    "The agent failed to load a module or to create a device node. This is a warning.",
    "Run `gpunode prepare` as root to see each step.",
)
DEVICES_KFD_MISSING = _define(
    "devices.kfd_missing",
    Stage.DEVICES,
    "`/dev/kfd` or the render node of an AMD GPU is absent. This is a fault.",
    "Check with `findmnt /dev` that `/dev` is a devtmpfs.",
)
GPU_NO_COMPUTE = _define(
    "gpu.no_compute",
    Stage.DEVICES,
    "KFD, the compute interface of amdgpu, does not list a GPU, so the GPU can run no job. This "
    "is a fault.",
    "Read `journalctl -k --grep 'amdgpu|kfd'`. Also run `gpunode doctor`, since hardening of the "
    "agent's unit can hide a GPU.",
)
DEVICES_ROOT_ONLY = _define(
    "devices.root_only",
    Stage.DEVICES,
    "Only root may open the GPUs' device nodes, so a pod that runs as another user cannot use its "
    "GPU. This is a warning.",
    "For NVIDIA, set `NVreg_DeviceFileMode=0666`, or a group with `NVreg_DeviceFileGID`, in "
    "`/etc/modprobe.d`. For AMD, run `udevadm trigger --subsystem-match=drm "
    "--subsystem-match=kfd` to give the nodes to the `render` group.",
)
DEVICES_GPU_GROUP = _define(
    "devices.gpu_group",
    Stage.DEVICES,
    "NVIDIA's device nodes belong to a group, which a pod that does not run as root needs in "
    "order to open its GPU. This is a note.",
    _ADD_GROUP,
)
DEVICES_RENDER_GROUP = _define(
    "devices.render_group",
    Stage.DEVICES,
    "AMD's device nodes belong to a group, which a pod that does not run as root needs in order "
    "to open its GPU. This is a note.",
    _ADD_GROUP,
)
DEVICES_UNLINKED = _define(
    "devices.unlinked",
    Stage.DEVICES,
    "A device node has no symlink in `/dev/char`, so `systemctl daemon-reload` would take the "
    "GPUs away from running containers. This is a warning.",
    "Run `gpunode prepare`.",
)
DEVICES_RELOAD_UNSAFE = _define(
    "devices.reload_unsafe",
    Stage.DEVICES,
    "A container has a GPU that systemd does not know about, as happens with NVIDIA's legacy "
    "hook, and would lose it at a `systemctl daemon-reload`. Installing or removing any package "
    "with a unit causes a reload, and that includes gpunode's package. This is a warning.",
    "Run `kubectl drain NODE --ignore-daemonsets` before you change packages. Pods that got their "
    "GPUs from gpunode are not affected.",
)

# The NVSwitch fabric.

FABRIC_MANAGER_ABSENT = _define(
    "fabric.manager_absent",
    Stage.FABRIC,
    "The host has NVSwitches, and Fabric Manager is not installed. Without the fabric, CUDA fails "
    "with error 802 although `nvidia-smi` looks normal. This is a fault.",
    _INSTALL_FABRIC_MANAGER,
)
FABRIC_MANAGER_MISMATCH = _define(
    "fabric.manager_mismatch",
    Stage.FABRIC,
    "The host has NVSwitches, and the version of Fabric Manager differs from the driver's. This "
    "is a fault.",
    _INSTALL_FABRIC_MANAGER,
)
FABRIC_MANAGER_DOWN = _define(
    "fabric.manager_down",
    Stage.FABRIC,
    "The host has NVSwitches, and Fabric Manager is not running. This is a fault.",
    "Run `systemctl restart nvidia-fabricmanager`. That unit's journal says why it stopped. If "
    "Fabric Manager lacks its InfiniBand modules, `mlx5_ib` and `ib_umad`, the doctor prints "
    "commands that load them now and at boot.",
)
FABRIC_NOT_READY = _define(
    "fabric.not_ready",
    Stage.FABRIC,
    "NVML reports that a GPU has not joined the NVSwitch fabric. CUDA then fails with error 802 "
    "although `nvidia-smi` looks normal. This is a fault.",
    "`gpunode doctor` says what to check, which is usually Fabric Manager. On GB200 and GB300, "
    "check the NMX Controller on the rack's NVLink switch trays. On any other host that shows no "
    "NVSwitch, check Fabric Manager on the hypervisor. If MIG devices were created before the GPU "
    "joined, run `gpunode mig apply`, after `gpunode mig keep` if no layout is stored.",
)

# The kernel's limits.

LIMITS_LOW = _define(
    "limits.low",
    Stage.LIMITS,
    "A kernel limit is below the value in gpunode's sysctl file or, without that file, below the "
    'usual minimum. All containers that run as root share the limit, and fail with "too many open '
    'files" when it runs out. This is a warning.',
    "Run `gpunode kernel configure`.",
)
LIMITS_OVERRIDDEN = _define(
    "limits.overridden",
    Stage.LIMITS,
    "A sysctl file that is read after gpunode's lowers one of the limits that gpunode sets. This "
    "is a warning.",
    "Remove the setting from the file that the message names, or run `gpunode kernel configure` "
    "if the message says so.",
)
LIMITS_INOTIFY_INSTANCES = _define(
    "limits.inotify_instances",
    Stage.LIMITS,
    "From the doctor, it means that a user has at least 80% of `fs.inotify.max_user_instances` in "
    "use, and the three largest consumers are named. An instance that is shared across a fork "
    "counts twice. From the agent, it means that the limit has run out, so the agent polls "
    "instead of using inotify. This is a warning.",
    "Raise the limit with `gpunode kernel configure --inotify-instances N`, or run "
    "`playbooks/site.yml`.",
)
LIMITS_INOTIFY_WATCHES = _define(
    "limits.inotify_watches",
    Stage.LIMITS,
    "From the doctor, it means that a user has at least 80% of `fs.inotify.max_user_watches` in "
    "use, and the three largest consumers are named. From the agent, it means that the limit has "
    "run out, so the agent polls instead of using inotify. This is a warning.",
    "Raise the limit with `gpunode kernel configure --inotify-watches N`, or run "
    "`playbooks/site.yml`.",
)
LIMITS_SYSTEM_FILES = _define(
    "limits.system_files",
    Stage.LIMITS,
    "From the doctor, it means that at least 80% of `fs.file-max` is in use, and the three "
    "largest consumers are named. From the agent, it means that the limit has run out, so the "
    "agent polls instead of using inotify. This is a warning.",
    "Raise the limit with `sysctl fs.file-max=N`.",
)
LIMITS_OPEN_FILES = _define(
    "limits.open_files",
    Stage.LIMITS,
    "From the doctor, it means that a process has reached 80% of its limit of open files, and up "
    "to three such processes are named. From the agent, it means that its own limit has run out, "
    "so it polls instead of using inotify. This is a warning.",
    "Run `gpunode kernel configure --unit UNIT`. A container gets the new limit when it next "
    "starts. For the agent, raise `LimitNOFILE` with `systemctl edit gpunode`.",
)
LIMITS_INOTIFY = _define(
    "limits.inotify",
    Stage.LIMITS,
    "The agent cannot use inotify, for a reason other than a limit, so it polls instead. This is "
    "a warning.",
    "No action is needed. The GPUs are advertised as usual.",
)
LIMITS_UNSEEN = _define(
    "limits.unseen",
    Stage.LIMITS,
    "The doctor is not running as root, so it cannot see what other users' processes have open. "
    "Its severity is `unchecked`.",
    "Run `sudo gpunode doctor`.",
)

# The container runtime.

RUNTIME_ABSENT = _define(
    "runtime.absent",
    Stage.RUNTIME,
    "Neither containerd nor CRI-O is installed. This is a fault, or a warning while kubelet is "
    "not running.",
    "Run `apt-get install containerd && gpunode runtime configure`.",
)
RUNTIME_STOPPED = _define(
    "runtime.stopped",
    Stage.RUNTIME,
    "Nothing listens on the container runtime's socket. This is a fault, or a warning while "
    "kubelet is not running.",
    "Start the runtime's unit, for example with `systemctl start containerd`.",
)
RUNTIME_CRI_DISABLED = _define(
    "runtime.cri_disabled",
    Stage.RUNTIME,
    "CRI, which kubelet needs, is listed in containerd's `disabled_plugins`. Docker's package "
    "ships containerd this way. This is a fault, or a warning while kubelet is not running.",
    "Run `gpunode runtime configure`.",
)
RUNTIME_CRI_FAILED = _define(
    "runtime.cri_failed",
    Stage.RUNTIME,
    "The runtime's daemon is running, but its CRI service has failed or does not answer. This is "
    "a fault, or a warning while kubelet is not running.",
    "Read the errors in the runtime's journal, for example with `journalctl -b -u containerd`.",
)
RUNTIME_CONFIG_INVALID = _define(
    "runtime.config_invalid",
    Stage.RUNTIME,
    "The runtime rejects its configuration files, or its default handler is not defined. It will "
    "not work after its next start. This is a fault.",
    "Correct the file that the message names, then restart the runtime.",
)
RUNTIME_CDI_UNSUPPORTED = _define(
    "runtime.cdi_unsupported",
    Stage.RUNTIME,
    "An injection strategy needs CDI, which containerd before 1.7.2 silently ignores. Pods would "
    "start without their GPUs. This is a fault.",
    "Install containerd 1.7.2 or later, then run `gpunode runtime configure`.",
)
RUNTIME_CDI_OFF = _define(
    "runtime.cdi_off",
    Stage.RUNTIME,
    "An injection strategy needs CDI, and containerd's `enable_cdi` is off. Pods would start "
    "without their GPUs, and without an error. This is a fault.",
    "Run `gpunode runtime configure`.",
)
RUNTIME_HANDLER_MISSING = _define(
    "runtime.handler_missing",
    Stage.RUNTIME,
    "NVIDIA's container toolkit is installed, but the runtime has no `nvidia` handler, so pods of "
    "that RuntimeClass do not start. This is a warning with the `envvar` or `volume-mounts` "
    "strategy, and otherwise a note.",
    "Run `gpunode runtime configure`.",
)
RUNTIME_HANDLER_BROKEN = _define(
    "runtime.handler_broken",
    Stage.RUNTIME,
    "The program of the default handler or of the `nvidia` handler is missing, so pods that use "
    "the handler cannot start. This is a fault for the default handler, and otherwise a warning.",
    "Install the program, or correct the handler in the runtime's configuration.",
)
RUNTIME_GPUS_EXPOSED = _define(
    "runtime.gpus_exposed",
    Stage.RUNTIME,
    "NVIDIA's runtime is the default handler, so a pod that requests no GPU gets all of them if "
    "its image sets `NVIDIA_VISIBLE_DEVICES=all`, as `nvidia/cuda` and `pytorch/pytorch` do. This "
    "is a note.",
    "gpunode does not need that default. Drain the node, make runc the default handler, and "
    "restart the runtime.",
)
RUNTIME_TOOLKIT_MISSING = _define(
    "runtime.toolkit_missing",
    Stage.RUNTIME,
    "The injection strategy is `envvar` or `volume-mounts`, and NVIDIA's container toolkit is not "
    "installed, so pods get no driver. This is a fault.",
    "Use the `auto` strategy, or install the toolkit and run `gpunode runtime configure`.",
)
RUNTIME_CGROUP_DRIVER = _define(
    "runtime.cgroup_driver",
    Stage.RUNTIME,
    "A handler's cgroup driver differs from kubelet's, so its pods fail to start or restart "
    "repeatedly. From version 1.31, kubelet uses the cgroup driver of containerd 2's default "
    "handler. This is a fault for the default handler while kubelet is running, and otherwise a "
    "warning.",
    "Drain the node, set containerd's `SystemdCgroup` or CRI-O's `cgroup_manager` as the message "
    "says, and restart the runtime.",
)
RUNTIME_DRIFT = _define(
    "runtime.drift",
    Stage.RUNTIME,
    "A runtime setting that gpunode made is not in effect any more. Another tool, such as "
    "kubespray, has probably rewritten the configuration, and will do so again. This is a "
    "warning.",
    "Give that tool the same settings, or run `gpunode runtime configure`. Add `--set-default` if "
    "the default handler was lost.",
)
RUNTIME_DROP_IN_OUTDATED = _define(
    "runtime.drop_in_outdated",
    Stage.RUNTIME,
    "gpunode's drop-in has a format that keeps k0s 1.36 and later from starting, or it names a "
    "conmon that CRI-O does not have any more, which keeps CRI-O from starting. This is a fault, "
    "or a warning on k0s before 1.36.",
    "Run `gpunode runtime configure`. On k0s before 1.36, run `gpunode runtime revert` before you "
    "upgrade k0s, and `gpunode runtime configure` afterwards.",
)
RUNTIME_RESTART_PENDING = _define(
    "runtime.restart_pending",
    Stage.RUNTIME,
    "The runtime has not been restarted since gpunode changed its files, so it still has the old "
    "settings. This is a warning.",
    "Restart the runtime's unit, for example with `systemctl restart containerd`.",
)
RUNTIME_UNKNOWN = _define(
    "runtime.unknown",
    Stage.RUNTIME,
    "Kubelet uses a socket that is neither containerd's nor CRI-O's, so it is not known whether "
    "the runtime can give GPUs to containers. Its severity is `unchecked`.",
    "If the runtime is containerd, run `gpunode runtime configure --service UNIT --socket PATH`.",
)
RUNTIME_UNCHECKED = _define(
    "runtime.unchecked",
    Stage.RUNTIME,
    "One of the runtime's files or its socket needs root, or the runtime's program hangs. Without "
    "root, the doctor checks the files, but not the daemon, drift or a pending restart. Its "
    "severity is `unchecked`.",
    "Run `sudo gpunode doctor`.",
)

# The agent: its process, configuration, pools, injection and metrics.

AGENT_ABSENT = _define(
    "agent.absent",
    Stage.AGENT,
    "The agent is not installed, so no GPU is advertised to kubelet. This is a fault.",
    "Run `ansible-playbook playbooks/site.yml`.",
)
AGENT_STOPPED = _define(
    "agent.stopped",
    Stage.AGENT,
    "The agent is not running, so no GPU is advertised to kubelet. This is a fault.",
    "Run `systemctl restart gpunode`, and read `journalctl -u gpunode`.",
)
AGENT_UNRESPONSIVE = _define(
    "agent.unresponsive",
    Stage.AGENT,
    "The agent is running, but does not answer. It may be starting, frozen or starved of CPU, and "
    "it may still have the GPUs open and advertise them. Its severity is `unchecked`.",
    "Read `systemctl status gpunode` and `journalctl -u gpunode`.",
)
AGENT_HARDENED = _define(
    "agent.hardened",
    Stage.AGENT,
    "A drop-in for `gpunode.service` restricts device access with `PrivateDevices`, "
    "`ProtectClock`, `DevicePolicy` or `DeviceAllow`. KFD shows an AMD GPU only to a process that "
    "may open its render node, so the agent would not see the GPUs. This is a fault.",
    "Find the drop-in with `systemctl cat gpunode.service`, and remove those settings.",
)
AGENT_STARVED = _define(
    "agent.starved",
    Stage.AGENT,
    "The worker that reads the GPUs has waited over 10 s for a CPU or for memory. The GPUs stay "
    "in service unless it waits for 180 s. This is a warning.",
    "Find the load with `systemd-cgtop`. Check that `systemctl status gpunode` shows the agent in "
    "`gpunode.slice`, with no CPU quota or memory limit.",
)
AGENT_UNWATCHED = _define(
    "agent.unwatched",
    Stage.AGENT,
    "The GPUs are withdrawn because nothing is monitoring them. Either the agent's task that "
    "monitors them has crashed and is being restarted, or the host has starved the worker of CPU "
    "or memory for 180 s. This is a fault.",
    "The agent keeps trying, and `journalctl -u gpunode` has the details. If the worker is "
    "starved, find the load with `systemd-cgtop`, and check that the agent has no CPU quota or "
    "memory limit.",
)
AGENT_PART_FAILED = _define(
    "agent.part_failed",
    Stage.AGENT,
    "One of the agent's tasks has crashed and is being restarted. If the task was monitoring GPUs "
    "or working out what to advertise, the GPUs are withdrawn meanwhile. This is a fault.",
    "Read `journalctl -u gpunode`, and report the crash with a support bundle from `gpunode "
    "bundle`.",
)
AGENT_SHADOW = _define(
    "agent.shadow",
    Stage.AGENT,
    "`shadow` is set, so the agent advertises no GPUs, sets no labels and exports no metrics. "
    "This is a warning.",
    "`gpunode diff` shows what a migration would change, and `playbooks/migrate.yml` carries it "
    "out.",
)
AGENT_PAUSED = _define(
    "agent.paused",
    Stage.AGENT,
    "`gpunode pause` has withdrawn the GPUs for maintenance. This is a warning.",
    "Wait until the pause ends, or run `gpunode resume`.",
)
CONFIG_INVALID = _define(
    "config.invalid",
    Stage.AGENT,
    "The agent cannot start with its configuration file. The doctor's other checks used the "
    "default settings. This is a fault.",
    "Correct the errors that `gpunode config check` reports.",
)
CONFIG_REJECTED = _define(
    "config.rejected",
    Stage.AGENT,
    "The last reload failed, so the last good configuration stays in force, and the agent's next "
    "start would fail. It can also mean that a new version of gpunode refuses the file, and runs "
    "with the settings that were saved before the upgrade. This is a warning.",
    "Correct the errors that `gpunode config check` reports, and run `systemctl reload gpunode`.",
)
CONFIG_RESTART_NEEDED = _define(
    "config.restart_needed",
    Stage.AGENT,
    "`simulate` has changed, which a reload cannot apply. This is a warning.",
    "Run `systemctl restart gpunode`.",
)
PROFILE_UNKNOWN = _define(
    "profile.unknown",
    Stage.AGENT,
    "The Node's label does not name any of the config profiles, so the current profile stays in "
    "force. This is a warning.",
    "Set the label to one of the profiles that the message lists, or remove it if there are none.",
)
LOG_UNREADABLE = _define(
    "log.unreadable",
    Stage.AGENT,
    "The agent cannot read the kernel's log. The GPUs are still advertised, and the driver's own "
    "events are still evaluated. This is a warning.",
    "Give the agent access to `/dev/kmsg`, and the `CAP_SYSLOG` capability.",
)
LEDGER_UNWRITABLE = _define(
    "ledger.unwritable",
    Stage.AGENT,
    "The health ledger cannot be written, so faults would be forgotten at a reboot. GPUs are "
    "advertised and withdrawn as usual. This is a warning.",
    "Free some space in `/var/lib/gpunode`, or repair its file system.",
)
LEDGER_DAMAGED = _define(
    "ledger.damaged",
    Stage.AGENT,
    "A copy of the health ledger could not be read, so earlier faults may have been forgotten. "
    "The agent renames such a file to end in `.damaged`, and reports this until you delete it. "
    "This is a warning.",
    "Quarantine any GPU that you know to be bad, then delete the file that the message names.",
)
MIG_EMPTY = _define(
    "mig.empty",
    Stage.AGENT,
    "A GPU has MIG on and no MIG devices, so it can run no job. This is a warning.",
    "Create MIG devices, or turn MIG off.",
)
MIG_OFFERED_WHOLE = _define(
    "mig.offered_whole",
    Stage.AGENT,
    "A GPU has MIG on, but is advertised whole because no `mig_strategy` is set. A job on it uses "
    "only one of its MIG devices. This is a warning.",
    "Set `mig_strategy` to `single` or `mixed`, or turn MIG off.",
)
MIG_DIFFERS = _define(
    "mig.differs",
    Stage.AGENT,
    "A GPU is not partitioned as its stored MIG layout says, or the stored layout cannot be read. "
    "This is a warning.",
    "Run `gpunode mig apply` to finish or restore the layout, or `gpunode mig keep` to accept the "
    "current one.",
)
MIG_DEFERRED = _define(
    "mig.deferred",
    Stage.AGENT,
    "A GPU has not joined the NVSwitch fabric, so its MIG devices have not been created yet. "
    "Creating them first would keep it out of the fabric. This is a warning.",
    "`gpunode doctor` says what to check. Once the GPU has joined, the agent has its MIG devices "
    "created. Without systemd, run `gpunode mig apply`.",
)
MIG_UNLIKE = _define(
    "mig.unlike",
    Stage.AGENT,
    "`mig_strategy` is `single`, but the devices are not all of one kind, so one resource would "
    "stand for different devices. This is a fault.",
    "Set `mig_strategy` to `mixed`, partition all GPUs in the same way, or put the other GPUs in "
    "a pool.",
)
POOL_UNMATCHED = _define(
    "pool.unmatched",
    Stage.AGENT,
    "A pool's selector matches nothing on this host, or the pool gets fewer devices than it asks "
    "for. This is a warning if the pool names GPUs, and otherwise a note.",
    "Correct the pool, unless it is meant for other hosts.",
)
POOL_WAITING = _define(
    "pool.waiting",
    Stage.AGENT,
    "A change to how a GPU is advertised is waiting for the pods that use the GPU to end. A "
    "change also waits while kubelet does not say which GPUs are allocated. This is a warning.",
    "Let those pods end, or delete them. If the allocations are unknown, check that kubelet is "
    "running and can read its `kubelet_internal_checkpoint`.",
)
POOL_UNDECIDED = _define(
    "pool.undecided",
    Stage.AGENT,
    "A pool selects by a product name, PCI address or MIG profile that has never been readable "
    "for this device, so the device is not advertised. This is a fault.",
    "The device is advertised once the driver answers. To assign it now, name its ID in an "
    "earlier pool.",
)
POOL_RENUMBERED = _define(
    "pool.renumbered",
    Stage.AGENT,
    "A GPU's number has changed, and a pod's checkpointed Allocate response has the old number. "
    "If its container restarted, it would get another GPU. This is a fault.",
    "Delete that pod. The `auto` injection strategy does not depend on these numbers.",
)
POOL_UNLIKE_PARTITIONS = _define(
    "pool.unlike_partitions",
    Stage.AGENT,
    "The AMD GPUs are in different partition modes, so `amd.com/gpu` would stand for different "
    "kinds of partition. This is a fault.",
    "Set `amd.naming` to `mixed`, partition all GPUs in the same way, or put the other GPUs in a "
    "pool.",
)
POOL_TOO_LARGE = _define(
    "pool.too_large",
    Stage.AGENT,
    "A resource would have more than 32,000 devices, so it is not advertised. This is a fault.",
    "Lower the resource's `replicas`.",
)
POOL_FORGETFUL = _define(
    "pool.forgetful",
    Stage.AGENT,
    "`offers.json` cannot be read or written, so the last config profile and pools are not "
    "remembered across a restart. This is a warning.",
    "The agent replaces a file that it cannot read. If it cannot write the file, free some space "
    "in `/var/lib/gpunode`, or repair its file system.",
)
MPS_FAILED = _define(
    "mps.failed",
    Stage.AGENT,
    "A GPU's MPS daemon does not work. This is a fault.",
    "Read `journalctl -u gpunode-mps@UUID`, with the GPU's UUID. The agent keeps trying.",
)
MPS_REFUSED = _define(
    "mps.refused",
    Stage.AGENT,
    "MPS cannot share a GPU as its pool asks, so the GPU is not advertised. MPS is not supported "
    "with MIG or on AMD GPUs. It allows at most 48 replicas, or 16 below compute capability 7.5. "
    "This is a fault.",
    "Change how the GPU's pool shares it.",
)
MPS_STOPPING = _define(
    "mps.stopping",
    Stage.AGENT,
    "A GPU has left an MPS pool, and is waiting for its MPS daemon to stop. This is a warning.",
    "Wait for the daemon to stop.",
)
INJECTION_FAILED = _define(
    "injection.failed",
    Stage.AGENT,
    "The agent cannot write the stable paths through which containers get their GPUs, or the CDI "
    "specs. This is a fault, or a warning if only the CDI specs are affected and the strategy "
    "does not need them.",
    "Check that `/run` and `/dev` are writable and have free space. The agent keeps trying.",
)
INJECTION_NO_CUDA = _define(
    "injection.no_cuda",
    Stage.AGENT,
    "The driver's `libcuda` is not installed, so pods would have no CUDA. This is a fault, or a "
    "warning if the agent cannot see the driver's files at all.",
    "Install `libcuda1` on Debian, or `libnvidia-compute-N-server` on Ubuntu. The agent notices "
    "it without a restart.",
)
INJECTION_NO_TOOLKIT = _define(
    "injection.no_toolkit",
    Stage.AGENT,
    "The `envvar` and `volume-mounts` strategies need NVIDIA's container runtime, which the agent "
    "cannot find. This is a warning.",
    "Remove the strategy from the configuration to use `auto`, or install NVIDIA's container "
    "toolkit.",
)
INJECTION_NO_CDI = _define(
    "injection.no_cdi",
    Stage.AGENT,
    "The chosen strategy uses CDI, which this host does not appear to support, so pods may start "
    "without their GPUs. This is a warning.",
    "Remove the strategy from the configuration to use `auto`, or run `gpunode runtime configure`.",
)
INJECTION_EXTRA_MISSING = _define(
    "injection.extra_missing",
    Stage.AGENT,
    "The configuration asks for a feature or an IMEX channel for which the host has no device "
    "node. This is a warning, or a fault for a channel if `injection.imex_required` is set.",
    "Provide the device node, or remove the setting that asks for it. The agent notices the node "
    "without a restart.",
)
INJECTION_NO_HOOKS = _define(
    "injection.no_hooks",
    Stage.AGENT,
    "Pods get NVIDIA GPUs through the direct Allocate response, which cannot run the hook that "
    "updates their ld cache. An image then fails with CUDA error 803 if its ld cache names an "
    "older compat `libcuda` and its `LD_LIBRARY_PATH` lacks `/usr/local/nvidia/lib64`. vLLM 0.9 "
    "and 0.10 are such images. This is a note.",
    "Use CDI, which needs containerd 1.7.2 or later, kubelet 1.31 or later, and `gpunode runtime "
    "configure`. Alternatively, put `/usr/local/nvidia/lib64` first in such a pod's "
    "`LD_LIBRARY_PATH`.",
)
METRICS_CANNOT_LISTEN = _define(
    "metrics.cannot_listen",
    Stage.AGENT,
    "The agent cannot listen on its metrics port, usually because another exporter uses it. The "
    "GPUs are advertised as usual. This is a warning.",
    "Find the other process with `ss -ltnp sport :PORT` and stop it, or give gpunode another port.",
)
METRICS_REFUSED = _define(
    "metrics.refused",
    Stage.AGENT,
    "In the last hour, a client was refused the metrics with a 403, because its address is public "
    "and not in `metrics.allow`. This is a note.",
    "`gpunode status` lists the clients. If one of them is your scraper, add it to "
    "`metrics.allow`.",
)
METRICS_TLS = _define(
    "metrics.tls",
    Stage.AGENT,
    "The files of the metrics certificate cannot be loaded. The last good certificate stays in "
    "use. If there is none, no metrics are served. This is a warning.",
    "Correct the files that `metrics.tls` names. The agent loads them again automatically.",
)
# The doctor reports these three under the stage of the check that did not finish.
DOCTOR_FAILED = _define(
    "doctor.failed",
    Stage.AGENT,
    "One of the doctor's checks failed, for example because it needs root, sysfs or a missing "
    "program. Its severity is `unchecked`.",
    "Fix the cause that the message gives, and run `sudo gpunode doctor` again.",
)
DOCTOR_TIMED_OUT = _define(
    "doctor.timed_out",
    Stage.AGENT,
    "One of the doctor's checks did not finish in time. Its severity is `unchecked`.",
    "Allow more time, for example with `gpunode doctor --timeout 60`.",
)
DOCTOR_HOST_BUSY = _define(
    "doctor.host_busy",
    Stage.AGENT,
    "The host gave one of the doctor's checks too little CPU time or memory. That says nothing "
    "about the GPUs or the driver, and does not stop any Ansible role. Its severity is "
    "`unchecked`.",
    "Run `systemd-run --scope --slice=gpunode.slice gpunode doctor --timeout 120`.",
)

# Kubelet.

KUBELET_ABSENT = _define(
    "kubelet.absent",
    Stage.KUBELET,
    "Kubelet is not installed, is not running, or is not listening for device plugins. This is a "
    "fault from the doctor, and a warning from the agent.",
    "Start kubelet, or join the host to a cluster. The agent then registers automatically.",
)
KUBELET_RECONNECTING = _define(
    "kubelet.reconnecting",
    Stage.KUBELET,
    "Kubelet has just stopped watching one of the agent's resources. This is a warning.",
    "No action is needed. The agent registers again.",
)
KUBELET_REGISTRATION_FAILED = _define(
    "kubelet.registration_failed",
    Stage.KUBELET,
    "Kubelet is listening, but refuses or ignores the agent's registration. This is a fault.",
    "Read kubelet's log. The agent keeps trying.",
)
KUBELET_RIVAL_PLUGIN = _define(
    "kubelet.rival_plugin",
    Stage.KUBELET,
    "A conflicting GPU device plugin is listening. Two plugins would allocate the same GPUs, so "
    "the agent does not register. This is a fault from the doctor, and a warning from the agent.",
    "Run `playbooks/migrate.yml`, or stop the other plugin. The agent then registers "
    "automatically.",
)
KUBELET_UNPROTECTED = _define(
    "kubelet.unprotected",
    Stage.KUBELET,
    "The agent cannot make a starting kubelet wait for the device lists, so a reboot or a restart "
    "of kubelet may fail GPU pods. This is a warning.",
    "Remove the cause that the message names, such as `fs.leases-enable=0`. Until then, drain the "
    "node before you restart kubelet. `hold_admission: false` turns the hold and this warning off.",
)
KUBELET_ALLOCATION_LOST = _define(
    "kubelet.allocation_lost",
    Stage.KUBELET,
    "Kubelet restarted without its checkpoint, and treats a running pod's GPU as free. The GPU "
    "takes no new pods until that pod ends. This is a warning.",
    "Let that pod end, or delete it.",
)

# The Node object and the API server.

NODE_NO_CREDENTIALS = _define(
    "node.no_credentials",
    Stage.NODE,
    "gpunode has no usable credentials for the API server. Labels are not published, but GPUs are "
    "advertised as usual. This is a warning from the agent, and `unchecked` from the doctor.",
    "Join the host to a cluster, or set `node.kubeconfig`.",
)
NODE_API_UNREACHABLE = _define(
    "node.api_unreachable",
    Stage.NODE,
    "The API server gives no usable answer. Labels are not published, but GPUs are advertised as "
    "usual. This is a warning from the agent, and `unchecked` from the doctor.",
    "Check the route to the API server.",
)
NODE_REFUSED = _define(
    "node.refused",
    Stage.NODE,
    "The API server answers requests for the Node with an error. Labels are not published, but "
    "GPUs are advertised as usual. This is a warning from the agent, and `unchecked` from the "
    "doctor.",
    "Check kubelet's credentials, and `node.name` if it is set.",
)
NODE_THROTTLED = _define(
    "node.throttled",
    Stage.NODE,
    "The API server is limiting the rate of gpunode's requests. Labels are not published, but "
    "GPUs are advertised as usual. This is a warning from the agent, and `unchecked` from the "
    "doctor.",
    "No action is needed. The agent waits for as long as the server asks, and tries again.",
)
NODE_NOT_FOUND = _define(
    "node.not_found",
    Stage.NODE,
    "The API server has no Node with this host's name. The agent cannot publish labels, but "
    "advertises GPUs as usual. This is a fault from the doctor, and a warning from the agent.",
    "Wait for kubelet to register the Node, or set `node.name`.",
)
NODE_NOT_READY = _define(
    "node.not_ready",
    Stage.NODE,
    "The Node is not Ready, so no new pods are scheduled on it. This is a fault.",
    "Find the reason with `kubectl describe node NODE`.",
)
NODE_CORDONED = _define(
    "node.cordoned",
    Stage.NODE,
    "The Node is cordoned, so it takes no new pods. This is a note.",
    "If you cordoned it and have finished, run `kubectl uncordon NODE`.",
)
NODE_COUNT_DIFFERS = _define(
    "node.count_differs",
    Stage.NODE,
    "The Node's allocatable count of a resource differs from the agent's count of healthy "
    "devices. The scheduler uses the Node's count, which should follow the agent's within 10 s. "
    "This is a warning, or a fault if the Node's count is 0.",
    "If the difference stays, read `journalctl -u gpunode -u kubelet --since -5min`.",
)
NODE_LABELS_DIFFER = _define(
    "node.labels_differ",
    Stage.NODE,
    "The Node lacks some of the agent's labels, or has other values for them, so pods that select "
    "by them are scheduled elsewhere. This is a warning.",
    "Check `gpunode status`, and whether another labeller is running.",
)
NODE_LABELS_REFUSED = _define(
    "node.labels_refused",
    Stage.NODE,
    "The API server refuses some of the labels. The others are still published. This is a warning.",
    "Check the cluster's admission policies.",
)
NODE_FILE_FAILED = _define(
    "node.file_failed",
    Stage.NODE,
    "The file of labels for Node Feature Discovery (NFD) cannot be written. This is a warning.",
    "Restart gpunode. If the file is not in NFD's own directory, add its directory to "
    "`ReadWritePaths` in the agent's unit.",
)
NODE_EVENTS_FAILED = _define(
    "node.events_failed",
    Stage.NODE,
    "The API server does not accept gpunode's Kubernetes Events. This is a warning.",
    "Read the events with `gpunode events` meanwhile. The agent keeps trying.",
)
NODE_GPU_DAEMONSET = _define(
    "node.gpu_daemonset",
    Stage.NODE,
    "The DaemonSet of a GPU device plugin, driver, toolkit, labeller or exporter selects this "
    "node, or will once the node has gpunode's labels and those that gpu-operator then adds. "
    "Taints are not considered. Its pod would compete with the agent, or replace the driver or "
    "runtime. This is a warning.",
    "Run `playbooks/migrate.yml`, or keep that DaemonSet off the node.",
)

# The next boot.

REBOOT_MODULE_MISSING = _define(
    "reboot.module_missing",
    Stage.REBOOT,
    "The next kernel has no module for the GPUs. For NVIDIA, DKMS has no source to build one from "
    "either. This is a warning. " + _NEXT_KERNEL,
    "Run `gpunode driver install`, adding `--version VERSION` for NVIDIA. If DKMS has amdgpu's "
    "source, run `dkms autoinstall -k RELEASE` instead.",
)
REBOOT_HEADERS_MISSING = _define(
    "reboot.headers_missing",
    Stage.REBOOT,
    "The next kernel has no nvidia module. DKMS has the source, but lacks that kernel's headers "
    "to build it with. This is a warning. " + _NEXT_KERNEL,
    _INSTALL_HEADERS,
)
REBOOT_DKMS_UNBUILT = _define(
    "reboot.dkms_unbuilt",
    Stage.REBOOT,
    "The next kernel has no nvidia module. DKMS has the source and the headers, but has not built "
    "it. This is a warning. " + _NEXT_KERNEL,
    _BUILD_MODULE,
)
REBOOT_FIRMWARE_MISSING = _define(
    "reboot.firmware_missing",
    Stage.REBOOT,
    "The firmware of amdgpu is not installed, so the GPUs would not work after a reboot. This is "
    "a warning.",
    _INSTALL_FIRMWARE,
)
REBOOT_MODULE_FOREIGN = _define(
    "reboot.module_foreign",
    Stage.REBOOT,
    "The next kernel has an nvidia module file that was built for another kernel. This is a "
    "warning. " + _NEXT_KERNEL,
    _BUILD_MODULE,
)
REBOOT_MODULE_DISABLED = _define(
    "reboot.module_disabled",
    Stage.REBOOT,
    "A modprobe rule or the kernel's command line would keep the GPU's module from loading at the "
    "next boot. This is a warning.",
    _ENABLE_MODULE,
)
REBOOT_UNSIGNED = _define(
    "reboot.unsigned",
    Stage.REBOOT,
    "The next kernel has an unsigned nvidia module, and module signatures are enforced, as they "
    "are under Secure Boot or lockdown. This is a warning. " + _NEXT_KERNEL,
    _SIGN_MODULE,
)
REBOOT_KEY_NOT_ENROLLED = _define(
    "reboot.key_not_enrolled",
    Stage.REBOOT,
    "The next kernel has an nvidia module whose signing key is not enrolled, and module "
    "signatures are enforced, as they are under Secure Boot or lockdown. Keys are compared by "
    "name, so the doctor misses a new key that has the name of an enrolled one. This is a "
    "warning. " + _NEXT_KERNEL,
    _ENROL_KEY,
)
REBOOT_WRONG_FLAVOUR = _define(
    "reboot.wrong_flavour",
    Stage.REBOOT,
    "The next kernel has the open nvidia module and a GPU needs the proprietary one, or the "
    "reverse. This is a warning. " + _NEXT_KERNEL,
    _CHANGE_FLAVOUR,
)
REBOOT_BRANCH_TOO_NEW = _define(
    "reboot.branch_too_new",
    Stage.REBOOT,
    "The next kernel has a branch of NVIDIA's driver that has dropped support for one of the "
    "GPUs. This is a warning. " + _NEXT_KERNEL,
    _INSTALL_OLDER_BRANCH,
)
REBOOT_BRANCH_TOO_OLD = _define(
    "reboot.branch_too_old",
    Stage.REBOOT,
    "The next kernel has a branch of NVIDIA's driver that is too old to support one of the GPUs. "
    "This is a warning. " + _NEXT_KERNEL,
    _INSTALL_NEWER_BRANCH,
)
REBOOT_MISMATCH = _define(
    "reboot.mismatch",
    Stage.REBOOT,
    "The next kernel has an nvidia module whose version differs from the library's. This is a "
    "warning. " + _NEXT_KERNEL,
    _BUILD_MODULE,
)
REBOOT_NOUVEAU = _define(
    "reboot.nouveau",
    Stage.REBOOT,
    "The nouveau driver is not blacklisted, so it may bind to the cards before NVIDIA's driver "
    "does at the next boot. This is a warning.",
    "Add `blacklist nouveau` to `/etc/modprobe.d/nouveau.conf`, and run `update-initramfs -u -k "
    "all`.",
)
REBOOT_FABRIC_DISABLED = _define(
    "reboot.fabric_disabled",
    Stage.REBOOT,
    "Fabric Manager's unit is disabled, masked or missing, so it would not start at the next "
    "boot. This is a warning.",
    "Run `systemctl unmask nvidia-fabricmanager; systemctl enable nvidia-fabricmanager`.",
)
REBOOT_FABRIC_MODULES_MISSING = _define(
    "reboot.fabric_modules_missing",
    Stage.REBOOT,
    "The next kernel lacks `mlx5_ib` or `ib_umad`, which Fabric Manager needs on HGX B200 and "
    "later. This is a warning. " + _NEXT_KERNEL,
    "On Ubuntu, install the package of kernel modules that the message names. Otherwise, install "
    "a kernel with InfiniBand support, then drain the node and reboot.",
)
REBOOT_FABRIC_MODULES_UNLISTED = _define(
    "reboot.fabric_modules_unlisted",
    Stage.REBOOT,
    "Fabric Manager needs `ib_umad` on HGX B200 and later, and nothing loads it at boot: not "
    "`modules-load.d`, `/etc/modules`, rdma-core or NVIDIA's OFED. This is a warning.",
    "Add the lines `mlx5_ib` and `ib_umad` to `/etc/modules-load.d/nvswitch.conf`.",
)
REBOOT_GPUS_IN_USE = _define(
    "reboot.gpus_in_use",
    Stage.REBOOT,
    "A different nvidia module will be loaded at the next reboot, and jobs are using the GPUs. A "
    "reboot now would end those jobs. This is a note.",
    "Run `kubectl drain NODE --ignore-daemonsets` before you reboot.",
)

"""The doctor's look at the container runtime. It reads, and changes nothing."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

from gpunode.host import programs
from gpunode.host.originals import Originals
from gpunode.kubelet.discovery import Kubelet
from gpunode.kubelet.layouts import Distribution
from gpunode.model import Fact, Problem, Severity, Stage, problem_ids
from gpunode.runtime import distributions, k0s
from gpunode.runtime.containerd.effective import Containerd
from gpunode.runtime.cri import CriState, cri_state, socket_identity
from gpunode.runtime.crio import Crio
from gpunode.runtime.discovery import Runtime, RuntimeKind, RuntimeOverrides, find_runtime
from gpunode.runtime.handler import Handler
from gpunode.runtime.journal import load_journal
from gpunode.runtime.ownership import OWNER, Setting, all_our_settings
from gpunode.runtime.summary import Cdi, Summary
from gpunode.runtime.textfiles import ConfigError, read_config
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.root import Root
from gpunode.util.text import listed, version_key

TIMEOUT = 2
CONFIGURE = "gpunode runtime configure"
FIRST_KUBELET_TO_ASK_FOR_THE_DRIVER = (1, 31)


@dataclass(frozen=True)
class RuntimeRequirements:
    """How GPUs are to reach containers on this host."""

    cdi: bool
    handler: Handler | None
    # The replies mean nothing without that handler.
    toolkit: bool = False
    # Whether a handler with this program gives containers the GPUs that their variables name.
    obeys_images: Callable[[str | None], bool] = lambda _program: False


def examine_runtime(
    root: Root, kubelet: Kubelet, needs: RuntimeRequirements, timeout: float = TIMEOUT
) -> Iterator[Problem | Fact]:
    """`timeout` is for each program that is run."""
    try:
        runtime = find_runtime(root, kubelet, RuntimeOverrides.recall(root))
        if runtime is None:
            yield from _absent(kubelet)
        elif runtime.kind is RuntimeKind.OTHER:
            yield from _unknown(runtime)
        else:
            yield from _Examination(root, kubelet, needs, runtime, timeout).findings()
    except (GpunodeError, OSError) as error:
        yield _unchecked(describe(error))


def _absent(kubelet: Kubelet) -> Iterator[Problem | Fact]:
    yield Fact(Stage.RUNTIME, "none")
    yield Problem(
        problem_ids.RUNTIME_ABSENT,
        Severity.FAULT if kubelet.pid else Severity.WARNING,
        seen="neither containerd nor CRI-O is installed",
        fix=f"apt-get install containerd && {CONFIGURE}",
        why="No pod can run without a container runtime.",
    )


def _unknown(runtime: Runtime) -> Iterator[Problem | Fact]:
    yield Fact(Stage.RUNTIME, f"unknown, at {runtime.socket}")
    yield Problem(
        problem_ids.RUNTIME_UNKNOWN,
        Severity.UNCHECKED,
        seen=f"kubelet uses {runtime.socket}, which is neither containerd's socket nor CRI-O's",
        fix=f"If it is a containerd: {CONFIGURE} --service UNIT --socket {runtime.socket}",
        why="Whether this runtime can give GPUs to containers is not known.",
    )


def _unchecked(seen: str) -> Problem:
    return Problem(
        problem_ids.RUNTIME_UNCHECKED,
        Severity.UNCHECKED,
        seen=seen,
        fix="sudo gpunode doctor",
        why="The runtime may have a fault that could not be seen.",
    )


@dataclass(frozen=True)
class _Examination:
    root: Root
    kubelet: Kubelet
    needs: RuntimeRequirements
    runtime: Runtime
    timeout: float

    @property
    def name(self) -> str:
        return self.runtime.kind.value

    @property
    def unit(self) -> str:
        owner = self.runtime.owner
        return self.runtime.unit or (owner.value.lower() if owner else "containerd")

    @property
    def blocking(self) -> Severity:
        """A host that is still being set up has no pods to fail."""
        return Severity.FAULT if self.kubelet.pid else Severity.WARNING

    def findings(self) -> Iterator[Problem | Fact]:
        state = cri_state(self.root, self.runtime.socket)
        summary = yield from self._configuration()
        # Before the daemon, since these are why it may have stopped.
        yield from self._k0s_drop_in() if self.runtime.owner is Distribution.K0S else ()
        yield from self._crio_monitor() if summary and self.runtime.kind is RuntimeKind.CRIO else ()
        yield from self._daemon(state, summary)
        if summary and summary.cri_enabled:
            yield from self._cdi(summary)
            yield from self._needed_handler(summary)
            yield from self._programs(summary)
            yield from self._default_handler(summary)
            yield from self._cgroup_drivers(summary)
        # Our own records are for root's eyes only.
        if state is not CriState.FORBIDDEN:
            yield from self._drift(summary) if summary else ()
            yield from self._pending_restart() if state is not CriState.STOPPED else ()

    def _configuration(self) -> Generator[Problem | Fact, None, Summary | None]:
        runtime = self.runtime
        of_owner = f" of {runtime.owner.value}" if runtime.owner else ""
        try:
            if runtime.kind is RuntimeKind.CRIO:
                summary = Crio(self.root, runtime, self.timeout).summary()
            elif runtime.owner and not distributions.has_generated(self.root, runtime):
                yield Fact(Stage.RUNTIME, f"{self.name}{of_owner}, not set up yet")
                return None
            else:
                program = runtime.program or "containerd"
                summary = (
                    Containerd(self.root, program, runtime.config, self.timeout).effective().summary
                )
        except ConfigError as error:
            yield Fact(Stage.RUNTIME, f"{self.name}{of_owner}, configuration invalid")
            yield self._invalid(str(error))
            return None
        except (GpunodeError, OSError) as error:
            yield _unchecked(describe(error))
            return None

        handlers = sorted(
            summary.handlers, key=lambda name: (name != summary.default_handler, name)
        )
        details = f"CDI {summary.cdi.value}, handlers {listed(handlers)}"
        details = details if summary.cri_enabled else "CRI disabled"
        yield Fact(Stage.RUNTIME, f"{self.name} {summary.version}{of_owner}, {details}")
        if summary.cri_enabled and summary.default_handler not in summary.handlers:
            yield self._invalid(f"the default handler {summary.default_handler!r} is not defined")
        return summary

    def _invalid(self, seen: str) -> Problem:
        return Problem(
            problem_ids.RUNTIME_CONFIG_INVALID,
            Severity.FAULT,
            seen=seen,
            fix=f"Correct {self.runtime.config}, then: systemctl restart {self.unit}",
            why=f"{self.name} cannot serve kubelet after its next start.",
        )

    def _k0s_drop_in(self) -> Iterator[Problem]:
        path = distributions.K0S_DROP_IN
        if k0s.has_old_format(read_config(self.root, path)):
            is_refused = k0s.refuses_old_format(self.root, self.runtime, self.timeout)
            yield Problem(
                problem_ids.RUNTIME_DROP_IN_OUTDATED,
                Severity.FAULT if is_refused else Severity.WARNING,
                seen=k0s.REFUSAL,
                fix=CONFIGURE if is_refused else k0s.UPGRADE_STEPS,
                why=(
                    "This host's k0s is that new, so the node cannot start."
                    if is_refused
                    else "The next upgrade of k0s would keep this node out of the cluster."
                ),
            )

    def _crio_monitor(self) -> Iterator[Problem]:
        if monitor := Crio(self.root, self.runtime, self.timeout).missing_monitor():
            yield Problem(
                problem_ids.RUNTIME_DROP_IN_OUTDATED,
                Severity.FAULT,
                seen=f"the monitor_path in our drop-in for CRI-O, {monitor}, is missing",
                fix=CONFIGURE,
                why="CRI-O does not start while the monitor of any handler is missing.",
            )

    def _daemon(self, state: CriState, summary: Summary | None) -> Iterator[Problem]:
        seen = f"{self.name} {state.value} ({self.runtime.socket})"
        if state is CriState.FORBIDDEN:
            yield _unchecked(seen)
        elif state is CriState.STOPPED:
            yield Problem(
                problem_ids.RUNTIME_STOPPED,
                self.blocking,
                seen=seen,
                fix=f"systemctl start {self.unit}",
                why="Kubelet cannot start or watch any pod.",
            )
        if summary and not summary.cri_enabled:
            yield Problem(
                problem_ids.RUNTIME_CRI_DISABLED,
                self.blocking,
                seen=f"CRI is under disabled_plugins in {self.runtime.config} or an import",
                fix=CONFIGURE,
                why="Kubelet speaks nothing else. Docker's package ships containerd this way.",
            )
        elif state in (CriState.ABSENT, CriState.SILENT):
            yield Problem(
                problem_ids.RUNTIME_CRI_FAILED,
                self.blocking,
                seen=seen,
                fix=f"journalctl -b -u {self.unit} --grep 'level=(warning|error|fatal)'",
                why="Kubelet cannot start or watch any pod, though the runtime's unit looks well.",
            )

    def _cdi(self, summary: Summary) -> Iterator[Problem]:
        why = "Pods will start without their GPUs, and no error will say so."
        if self.needs.cdi and summary.cdi is Cdi.UNSUPPORTED:
            yield Problem(
                problem_ids.RUNTIME_CDI_UNSUPPORTED,
                Severity.FAULT,
                seen=f"containerd {summary.version} ignores the CDI devices that kubelet passes",
                fix=f"Install containerd 1.7.2 or later, then: {CONFIGURE}",
                why=why,
            )
        elif self.needs.cdi and summary.cdi is Cdi.OFF:
            yield Problem(
                problem_ids.RUNTIME_CDI_OFF,
                Severity.FAULT,
                seen=f"enable_cdi is off in containerd {summary.version}",
                fix=CONFIGURE,
                why=why,
            )

    def _needed_handler(self, summary: Summary) -> Iterator[Problem]:
        handler = self.needs.handler
        if handler is None or handler.name in summary.handlers:
            return
        severity = Severity.WARNING if self.needs.toolkit else Severity.NOTE
        if programs.find(self.root, handler.program):
            yield Problem(
                problem_ids.RUNTIME_HANDLER_MISSING,
                severity,
                seen=f"{handler.program} is installed, but there is no {handler.name} handler",
                fix=CONFIGURE,
                why=f"Pods of the {handler.name} RuntimeClass will not start.",
            )
        elif self.needs.toolkit:
            yield Problem(
                problem_ids.RUNTIME_TOOLKIT_MISSING,
                Severity.FAULT,
                seen=f"{handler.program} is not installed",
                fix=f"Use the strategy auto, or install the container toolkit, then: {CONFIGURE}",
                why="With the strategies envvar and volume-mounts, pods get no driver without it.",
            )

    def _programs(self, summary: Summary) -> Iterator[Problem]:
        for name in self._handlers_in_use(summary):
            program = summary.handlers[name].program or ""
            # A bare name is looked up in the daemon's PATH, which a distribution extends.
            is_ours_to_find = program.startswith("/") or not self.runtime.owner
            if program and is_ours_to_find and not programs.find(self.root, program):
                is_default = name == summary.default_handler
                yield Problem(
                    problem_ids.RUNTIME_HANDLER_BROKEN,
                    Severity.FAULT if is_default else Severity.WARNING,
                    seen=f"the {name} handler runs {program}, which is missing",
                    fix=f"Install {program}, or correct the handler in {self.runtime.config}",
                    why="No pod can start." if is_default else "Pods that ask for it cannot start.",
                )

    def _default_handler(self, summary: Summary) -> Iterator[Problem]:
        default = summary.handlers.get(summary.default_handler)
        if default and self.needs.obeys_images(default.program):
            yield Problem(
                problem_ids.RUNTIME_GPUS_EXPOSED,
                Severity.NOTE,
                seen=f"the default handler, {summary.default_handler}, runs {default.program}",
                fix=(
                    f"gpunode needs no such default. Drain the node, make runc the default in "
                    f"{self.runtime.config}, then: systemctl restart {self.unit}"
                ),
                why=(
                    "A pod that requests no GPU gets all of them if its image sets "
                    "NVIDIA_VISIBLE_DEVICES=all, as nvidia/cuda and pytorch/pytorch do."
                ),
            )

    def _handlers_in_use(self, summary: Summary) -> list[str]:
        names = (summary.default_handler, self.needs.handler and self.needs.handler.name)
        return [name for name in summary.handlers if name in names]

    def _cgroup_drivers(self, summary: Summary) -> Iterator[Problem]:
        default = summary.handlers.get(summary.default_handler)
        drivers = {name: each.cgroup_driver for name, each in summary.handlers.items()}
        wanted, whose = self.kubelet.cgroup_driver, "kubelet"
        differs = any(driver not in (None, wanted) for driver in drivers.values())
        if wanted is None or (differs and summary.tells_cgroup_driver and self._kubelet_asks()):
            wanted, whose = default.cgroup_driver if default else None, "the default handler"
        for name, driver in drivers.items():
            if wanted and driver and driver != wanted:
                is_crio = self.runtime.kind is RuntimeKind.CRIO
                setting = (
                    f'cgroup_manager = "{wanted}"'
                    if is_crio
                    else f"SystemdCgroup = {str(wanted == 'systemd').lower()} for {name}"
                )
                yield Problem(
                    problem_ids.RUNTIME_CGROUP_DRIVER,
                    self.blocking if name == summary.default_handler else Severity.WARNING,
                    seen=f"the {name} handler uses the {driver} cgroup driver, {whose} {wanted}",
                    fix=(
                        f"Drain the node, set {setting} in {self.runtime.config}, "
                        f"then: systemctl restart {self.unit}"
                    ),
                    why="Its pods fail to start, or are restarted again and again.",
                )

    def _kubelet_asks(self) -> bool:
        """A newer kubelet takes the runtime's driver, whatever its own configuration says."""
        try:
            said = programs.run(self.root, "kubelet", "--version", timeout=self.timeout).stdout
        except programs.ProgramError:
            return False
        return version_key(said) >= FIRST_KUBELET_TO_ASK_FOR_THE_DRIVER

    def _drift(self, summary: Summary) -> Iterator[Problem]:
        settings = all_our_settings(Originals(self.root, OWNER))
        if lost := [setting for setting in settings if _is_lost(setting, summary)]:
            sets_default = any(setting.is_default_handler for setting in lost)
            names = sorted(".".join(each.key[-2 if each.handler else -1 :]) for each in lost)
            yield Problem(
                problem_ids.RUNTIME_DRIFT,
                Severity.WARNING,
                seen=f"what gpunode set is no longer in effect: {listed(names)}",
                fix=(
                    f"Give that tool the same settings, or: {CONFIGURE}"
                    + (" --set-default" if sets_default else "")
                ),
                why="Another tool, such as kubespray, rewrites the configuration, and will again.",
            )

    def _pending_restart(self) -> Iterator[Problem]:
        journal = load_journal(self.root)
        if journal and journal.incarnation == socket_identity(self.root, self.runtime.socket):
            yield Problem(
                problem_ids.RUNTIME_RESTART_PENDING,
                Severity.WARNING,
                seen=f"{self.name} has not been restarted since {listed(journal.steps)} changed",
                fix=f"systemctl restart {self.unit}",
                why="It still runs with the old settings.",
            )


def _is_lost(setting: Setting, summary: Summary) -> bool:
    if not summary.cri_enabled:
        return setting.key == ("disabled_plugins",)
    if setting.handler:
        return setting.handler not in summary.handlers
    if setting.is_default_handler:
        return bool(setting.new != summary.default_handler)
    return setting.key[-1] == "enable_cdi" and summary.cdi is Cdi.OFF

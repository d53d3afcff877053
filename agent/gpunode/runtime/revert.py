"""`gpunode runtime revert`."""

from collections.abc import Iterator, Mapping

from gpunode.host.changes import Changes
from gpunode.host.originals import Original, Originals
from gpunode.kubelet.discovery import find_kubelet
from gpunode.runtime import distributions
from gpunode.runtime.containerd.effective import Containerd
from gpunode.runtime.containerd.proof import prove_confined, prove_startable
from gpunode.runtime.cri import pods_using
from gpunode.runtime.discovery import (
    CHOICE_FILE,
    Runtime,
    RuntimeKind,
    RuntimeOverrides,
    find_runtime,
)
from gpunode.runtime.journal import FileState, Step, load_journal
from gpunode.runtime.ownership import OWNER, config_records, our_settings, without_our_settings
from gpunode.runtime.service import service_of
from gpunode.runtime.textfiles import ConfigError, read_config
from gpunode.runtime.tomltext import TomlError, parse, spell
from gpunode.runtime.transaction import Transaction
from gpunode.runtime.trees import lookup
from gpunode.util.root import Root
from gpunode.util.text import listed


def revert(root: Root, *, may_restart: bool, dry_run: bool) -> Changes:
    originals = Originals(root, OWNER)
    records = config_records(originals)
    if not originals.files and load_journal(root) is None:
        return Changes(notes=["gpunode has not changed the container runtime."])

    kubelet = find_kubelet(root)
    runtime = find_runtime(root, kubelet, RuntimeOverrides.recall(root))
    service = service_of(root, runtime) if runtime else None
    try:
        steps = {path: reverting_step(root, path, record) for path, record in records.items()}
        if runtime:
            refuse_while_used(root, runtime, records)
        serves_cri = _prove(root, runtime, steps) if runtime else True
        cuts_off_kubelet = not serves_cri and kubelet.pid is not None
        restartable = None if cuts_off_kubelet else service
        transaction = Transaction(root, originals, restartable, may_restart, dry_run)
        changes = transaction.carry_out(steps, serves_cri)
    except (ConfigError, TomlError) as error:
        raise ConfigError(f"{error}. Nothing was changed.") from None
    # A restart that was put off needs the choice to find its daemon.
    if not dry_run and list(originals.files) == [CHOICE_FILE] and load_journal(root) is None:
        originals.restore(CHOICE_FILE)

    changes.notes += [note for path, step in steps.items() for note in _leftovers(path, step)]
    if service and cuts_off_kubelet:
        changes.warnings.append(
            f"The original configuration disables CRI, which kubelet is using. {service.name} "
            "was not restarted: kubelet will lose its runtime when it is."
        )
    return changes


def refuse_while_used(root: Root, runtime: Runtime, records: Mapping[str, Original]) -> None:
    """Raises if a running pod uses a handler that we added to one of these files."""
    settings = (setting for record in records.values() for setting in our_settings(record))
    # A runc that we have spelt out is still there afterwards, as the built-in one.
    handlers = {each.handler for each in settings if each.handler} - {"runc"}
    if pods := pods_using(root, runtime.socket, handlers):
        raise ConfigError(
            f"without the {listed(sorted(handlers))} handler, no container could restart in "
            f"{listed(pods)}: delete those pods or drain the node"
        )


def reverting_step(root: Root, path: str, record: Original) -> Step:
    """The step that takes our settings out of one file."""
    now = read_config(root, path)
    try:
        return Step(FileState(now, record), FileState(without_our_settings(record, now), None))
    except TomlError as error:
        raise ConfigError(f"{path}: {error}") from None


def _prove(root: Root, runtime: Runtime, steps: Mapping[str, Step]) -> bool:
    """Only our settings change, and what is left will start. Returns whether it serves CRI."""
    if runtime.kind is not RuntimeKind.CONTAINERD or runtime.program is None:
        return True
    if runtime.owner and not distributions.has_generated(root, runtime):
        return True
    containerd = Containerd(root, runtime.program, runtime.config)
    texts = {path: step.after.text for path, step in steps.items() if step.changes_text}
    if steps and not texts:
        return True
    after = containerd.effective(texts)
    try:
        before = containerd.effective()
    except ConfigError:
        # As after a downgrade. There is nothing to compare with, and the revert is the cure.
        return after.cri_enabled
    ours = [
        setting.key[2:]
        for step in steps.values()
        if step.before.record
        for setting in our_settings(step.before.record)
        if setting.key[0] == "plugins"
    ]
    prove_confined(before, after, ours)
    prove_startable(after)
    return after.cri_enabled


def _leftovers(path: str, step: Step) -> Iterator[str]:
    record = step.before.record
    if record is None or step.after.text in (None, record.before):
        return
    tree = parse(step.after.text or "")
    for setting in our_settings(record):
        if lookup(tree, setting.key) not in (None, setting.old):
            yield f"{path} keeps {spell(setting.key)}, which others have changed or rely on."

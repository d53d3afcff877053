"""`gpunode runtime revert`: removes gpunode's settings, and keeps other people's."""

from collections.abc import Iterator, Mapping

from gpunode.host.changes import Changes
from gpunode.host.originals import Original, Originals
from gpunode.kubelet.checkpoint import FILE as CHECKPOINT
from gpunode.kubelet.checkpoint import Checkpoint
from gpunode.kubelet.discovery import find_kubelet
from gpunode.runtime import distributions
from gpunode.runtime.containerd.editing import verify_no_other_change, verify_startable
from gpunode.runtime.containerd.effective import Containerd
from gpunode.runtime.cri import pods_among, pods_using
from gpunode.runtime.discovery import (
    OVERRIDES_FILE,
    Runtime,
    RuntimeKind,
    RuntimeOverrides,
    find_runtime,
)
from gpunode.runtime.journal import FileState, FileStep, load_journal
from gpunode.runtime.ownership import OWNER, config_records, our_settings, without_our_settings
from gpunode.runtime.service import runtime_service
from gpunode.runtime.toml_read import (
    ConfigError,
    TomlError,
    dotted,
    errors_in,
    lookup,
    parse,
    read_config,
)
from gpunode.runtime.transaction import RuntimeTransaction
from gpunode.util.root import Root
from gpunode.util.text import listed

# The annotations from which containerd takes CDI devices.
CDI_PREFIX = "cdi.k8s.io/"
SKIP_ADVICE = "To leave the runtime for later, run reset.yml with --skip-tags runtime"


def revert(root: Root, *, may_restart: bool, dry_run: bool) -> Changes:
    """Undoes `configure`. The runtime is not restarted if that would cut kubelet off from it."""
    originals = Originals(root, OWNER)
    records = config_records(originals)
    if not originals.files and load_journal(root) is None:
        return Changes(notes=["gpunode has not changed the container runtime."])

    kubelet = find_kubelet(root)
    runtime = find_runtime(root, kubelet, RuntimeOverrides.load(root))
    service = runtime_service(root, runtime) if runtime else None
    try:
        steps = {path: reverting_step(root, path, record) for path, record in records.items()}
        if runtime:
            refuse_while_used(root, runtime, records)
        serves_cri = _verify(root, runtime, steps) if runtime else True
        cuts_off_kubelet = not serves_cri and kubelet.pid is not None
        restartable = None if cuts_off_kubelet else service
        transaction = RuntimeTransaction(root, originals, restartable, may_restart, dry_run)
        changes = transaction.apply(steps, serves_cri)
    except (ConfigError, TomlError) as error:
        raise ConfigError(f"{error}. Nothing was changed.") from None
    # The overrides stay while a restart is postponed, since they say which daemon to restart.
    if not dry_run and list(originals.files) == [OVERRIDES_FILE] and load_journal(root) is None:
        originals.restore(OVERRIDES_FILE)

    changes.notes += [note for path, step in steps.items() for note in _kept_settings(path, step)]
    if service and cuts_off_kubelet:
        changes.warnings.append(
            f"The original configuration disables CRI, which kubelet is using. {service.name} "
            "was not restarted: kubelet will lose its runtime when it is."
        )
    return changes


def refuse_while_used(root: Root, runtime: Runtime, records: Mapping[str, Original]) -> None:
    """Raises if a running pod uses a handler that we added to one of these files."""
    settings = (setting for record in records.values() for setting in our_settings(record))
    # runc is exempt, because the built-in runc takes the place of the one that we wrote.
    handlers = {setting.handler for setting in settings if setting.handler} - {"runc"}
    if pods := pods_using(root, runtime.socket, handlers):
        raise ConfigError(
            f"without the {listed(sorted(handlers))} handler, no container could restart in "
            f"{listed(pods)}: delete those pods or drain the node"
        )


def reverting_step(root: Root, path: str, record: Original) -> FileStep:
    """Returns the step that removes our settings from one file."""
    current = read_config(root, path)
    with errors_in(path):
        reverted = without_our_settings(record, current)
    return FileStep(FileState(current, record), FileState(reverted, None))


def _verify(root: Root, runtime: Runtime, steps: Mapping[str, FileStep]) -> bool:
    """Verifies that the revert is safe for containerd. Returns whether CRI will be served."""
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
        # The present files do not load, as after a downgrade of containerd. There is nothing to
        # compare with, and the revert fixes them.
        return after.cri_enabled
    ours = [
        setting.key[2:]
        for step in steps.values()
        if step.before.record
        for setting in our_settings(step.before.record)
        if setting.key[0] == "plugins"
    ]
    verify_no_other_change(before, after, ours)
    verify_startable(after)
    if before.cdi_enabled and not after.cdi_enabled:
        _refuse_while_cdi_is_used(root, runtime)
    return after.cri_enabled


def _refuse_while_cdi_is_used(root: Root, runtime: Runtime) -> None:
    """Raises if a running pod has CDI devices, which containerd ignores silently without CDI."""
    checkpoint = Checkpoint(root)
    checkpoint.reload()
    if checkpoint.identity and checkpoint.allocations is None:
        raise ConfigError(
            f"{CHECKPOINT} cannot be read, so it is unknown whether pods need CDI: drain the node "
            f"and remove that file. {SKIP_ADVICE}"
        )
    uids = {
        allocation.pod_uid
        for allocation in checkpoint.allocations or ()
        if (edits := allocation.response)
        and (edits.cdi_devices or any(key.startswith(CDI_PREFIX) for key in edits.annotations))
    }
    if pods := pods_among(root, runtime.socket, uids):
        raise ConfigError(
            f"without CDI, containers would restart with no GPU in {listed(pods)}: delete those "
            f"pods or drain the node. {SKIP_ADVICE}"
        )


def _kept_settings(path: str, step: FileStep) -> Iterator[str]:
    """Yields a note for each setting of ours that the revert leaves in the file."""
    record = step.before.record
    if record is None or step.after.text in (None, record.before):
        return
    tree = parse(step.after.text or "")
    for setting in our_settings(record):
        if lookup(tree, setting.key) not in (None, setting.old):
            yield f"{path} keeps {dotted(setting.key)}, which others have changed or rely on."

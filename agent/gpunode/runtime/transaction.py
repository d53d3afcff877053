"""Writes a runtime's files, restarts it and checks CRI. Any failure rolls the files back."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gpunode.host.changes import Changes, FileChange
from gpunode.host.originals import Originals, remove_file
from gpunode.runtime.cri import CriState
from gpunode.runtime.journal import FileState, FileStep, RuntimeJournal, load_journal, save_journal
from gpunode.runtime.service import RuntimeService
from gpunode.runtime.toml_read import ConfigError, read_config
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.files import make_public_directory, write_atomically
from gpunode.util.interrupts import InterruptError, one_interrupt
from gpunode.util.root import Root
from gpunode.util.text import listed


@dataclass(frozen=True)
class RuntimeTransaction:
    """Applies one command's file changes to the runtime, completely or not at all."""

    root: Root
    originals: Originals
    # None if there is no daemon to restart.
    service: RuntimeService | None
    may_restart: bool
    dry_run: bool

    def apply(self, steps: Mapping[str, FileStep], serves_cri: bool) -> Changes:
        """Applies the steps, and also finishes a restart that an earlier run left pending.

        `serves_cri` says whether the new configuration has CRI enabled.
        """
        edits = {path: step for path, step in steps.items() if step.changes_text}
        for path in edits:
            self._check_symlink(path)
        service = self.service
        must_not_restart = bool(edits) and not self.may_restart
        if must_not_restart and service and service.restarts_itself and service.is_running():
            why = "k0s restarts containerd as soon as a drop-in changes"
            return Changes(warnings=[f"{listed(edits)} was left alone, as {why}."])

        changes = Changes()
        for path, step in edits.items():
            changes.files.append(FileChange(path, step.before.text, step.after.text))
        journal = self._pending_journal(service, edits, serves_cri) if service else None
        restart = None
        if service and journal:
            restart = service if self._decide_restart(service, changes) else None
        elif service and edits:
            changes.notes.append(f"{service.name} needs no restart, and is left as it is.")
        if not self.dry_run:
            self._commit(steps, journal, restart)
        return changes

    def _check_symlink(self, path: str) -> None:
        file = self.root.path(path)
        if file.is_symlink() and not file.exists():
            raise ConfigError(f"{path} is a broken symlink")
        if not file.resolve().is_relative_to(self.root.directory.resolve()):
            raise ConfigError(f"{path} is a symlink that leads out of {self.root.directory}")

    def _pending_journal(
        self, service: RuntimeService, edits: Mapping[str, FileStep], serves_cri: bool
    ) -> RuntimeJournal | None:
        """Returns all changes since the last successful start, or None if no restart is due."""
        earlier = load_journal(self.root)
        identity = service.socket_identity()
        # The user may have restarted it since, or a run of ours that was then killed.
        was_restarted = earlier is not None and service.has_ended_since(earlier.socket_identity)
        is_broken = earlier is not None and was_restarted and service.is_broken(earlier.serves_cri)
        steps = dict(earlier.steps) if earlier and (is_broken or not was_restarted) else {}
        for path, step in edits.items():
            continues = path in steps and steps[path].after.text == step.before.text
            steps[path] = replace(step, before=steps[path].before) if continues else step
        if is_broken or (
            any(step.changes_text for step in steps.values()) and service.is_running()
        ):
            return RuntimeJournal(identity, serves_cri, steps)
        return None

    def _decide_restart(self, service: RuntimeService, changes: Changes) -> bool:
        """Adds the restart to `changes` as an action or a warning. Returns whether to do it."""
        if obstacle := service.restart_obstacle():
            changes.warnings.append(
                f"A restart of {service.name} is due, and is left to you: {obstacle}."
            )
        elif not self.may_restart:
            changes.warnings.append(
                f"A restart of {service.name} is due. A run without --no-restart will do it."
            )
        else:
            changes.actions.append(f"restart {service.name}")
        return bool(changes.actions)

    def _commit(
        self,
        steps: Mapping[str, FileStep],
        journal: RuntimeJournal | None,
        restart: RuntimeService | None,
    ) -> None:
        earlier = load_journal(self.root)
        served_cri = restart is not None and restart.cri_state() is CriState.READY
        with one_interrupt() as ignore_interrupts:
            try:
                # The journal is saved first, so that the next run can finish if this one is killed.
                save_journal(self.root, journal)
                for path, step in steps.items():
                    if read_config(self.root, path) != step.before.text:
                        raise ConfigError(f"someone else has just changed {path}")
                    self._write(path, step.after)
            except (GpunodeError, OSError) as error:
                ignore_interrupts()
                self._undo(steps)
                save_journal(self.root, earlier)
                raise GpunodeError(f"{describe(error)}. Nothing was changed.") from None
            if restart and journal:
                try:
                    restart.restart(journal.socket_identity, journal.serves_cri)
                except (GpunodeError, OSError) as error:
                    ignore_interrupts()
                    raise self._roll_back(restart, journal, steps, served_cri, error) from None
                save_journal(self.root, None)

    def _roll_back(
        self,
        service: RuntimeService,
        journal: RuntimeJournal,
        steps: Mapping[str, FileStep],
        served_cri: bool,
        cause: Exception,
    ) -> GpunodeError:
        """Restores the files and restarts the daemon. Returns the error to report."""
        failed = f"{service.name} did not come back with the new configuration: {describe(cause)}"
        report = [describe(cause) if isinstance(cause, InterruptError) else failed]
        identity = service.socket_identity()
        try:
            if kept := self._undo({**steps, **journal.steps}):
                report.append(f"Someone else has changed {listed(kept)} since, so it was kept")
            service.restart(identity, served_cri)
        except (GpunodeError, OSError) as error:
            report.append(f"THE ROLLBACK FAILED TOO: {describe(error)}")
        else:
            report.append(f"The change was rolled back, and it {service.cri_state().value} again")
        save_journal(self.root, None)
        report.append(f"See `journalctl -u {service.runtime.unit}`")
        return GpunodeError(" ".join(f"{sentence.rstrip('.')}." for sentence in report))

    def _undo(self, steps: Mapping[str, FileStep]) -> list[str]:
        """Restores the files. Returns those left alone because someone else has edited them."""
        kept = []
        for path, step in reversed(list(steps.items())):
            if read_config(self.root, path) in (step.after.text, step.before.text):
                self._write(path, step.before)
            else:
                kept.append(path)
        return kept

    def _write(self, path: str, state: FileState) -> None:
        """Brings a file and its saved original to this state.

        The original is saved before the write and forgotten only after it, so a crash never loses
        it.
        """
        saved = self.originals.files.get(path)
        if state.record and state.record != saved:
            self.originals.remember(path, state.record)
        file = self.root.path(path)
        if state.text is None:
            remove_file(self.root, path, saved.made_directories if saved else [])
        elif state.text != read_config(self.root, path):
            make_public_directory(file.parent)
            write_atomically(file, state.text)
        if saved and state.record is None:
            self.originals.remember(path, None)

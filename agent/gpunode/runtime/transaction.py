"""Replaces the files, restarts the runtime and checks CRI, or else puts everything back."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from gpunode.host.changes import Changes, FileChange
from gpunode.host.originals import Original, Originals
from gpunode.runtime.cri import CriState
from gpunode.runtime.journal import FileState, Journal, Step, load_journal, save_journal
from gpunode.runtime.service import Service
from gpunode.runtime.textfiles import ConfigError, read_config
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.files import make_public_directory, write_atomically
from gpunode.util.interrupts import InterruptError, one_interrupt
from gpunode.util.root import Root
from gpunode.util.text import listed


@dataclass(frozen=True)
class Transaction:
    root: Root
    originals: Originals
    # None: there is no daemon to restart.
    service: Service | None
    may_restart: bool
    dry_run: bool

    def carry_out(self, steps: Mapping[str, Step], serves_cri: bool) -> Changes:
        edits = {path: step for path, step in steps.items() if step.changes_text}
        for path in edits:
            self._check_place(path)
        service = self.service
        if edits and service and service.restarts_itself and self._must_wait(service):
            why = "k0s restarts containerd as soon as a drop-in changes"
            return Changes(warnings=[f"{listed(edits)} was left alone, as {why}."])

        files = [
            FileChange(path, each.before.text, each.after.text) for path, each in edits.items()
        ]
        changes = Changes(files)
        journal = self._journal(service, edits, serves_cri) if service else None
        restart = None
        if service and journal:
            restart = service if self._decide_restart(service, changes) else None
        elif service and edits:
            changes.notes.append(f"{service.name} needs no restart, and is left as it is.")
        if not self.dry_run:
            self._commit(steps, journal, restart)
        return changes

    def _must_wait(self, service: Service) -> bool:
        return not self.may_restart and service.is_running()

    def _check_place(self, path: str) -> None:
        file = self.root.path(path)
        if file.is_symlink() and not file.exists():
            raise ConfigError(f"{path} is a link that leads nowhere")
        if not file.resolve().is_relative_to(self.root.directory.resolve()):
            raise ConfigError(f"{path} is a link that leads out of {self.root.directory}")

    def _journal(
        self, service: Service, edits: Mapping[str, Step], serves_cri: bool
    ) -> Journal | None:
        """All that has changed since the runtime last started well. None if no restart is due."""
        earlier = load_journal(self.root)
        incarnation = service.incarnation()
        # Restarted since, by an operator or by a run of ours that was then killed.
        was_restarted = earlier is not None and service.has_ended_since(earlier.incarnation)
        is_broken = earlier is not None and was_restarted and service.is_broken(earlier.serves_cri)
        steps = dict(earlier.steps) if earlier and (is_broken or not was_restarted) else {}
        for path, step in edits.items():
            follows_on = path in steps and steps[path].after.text == step.before.text
            steps[path] = replace(step, before=steps[path].before) if follows_on else step
        if is_broken or (
            any(step.changes_text for step in steps.values()) and service.is_running()
        ):
            return Journal(incarnation, serves_cri, steps)
        return None

    def _decide_restart(self, service: Service, changes: Changes) -> bool:
        if hindrance := service.hindrance():
            changes.warnings.append(
                f"A restart of {service.name} is due, and is left to you: {hindrance}."
            )
        elif not self.may_restart:
            changes.warnings.append(
                f"A restart of {service.name} is due. A run without --no-restart will do it."
            )
        else:
            changes.actions.append(f"restart {service.name}")
        return bool(changes.actions)

    def _commit(
        self, steps: Mapping[str, Step], journal: Journal | None, restart: Service | None
    ) -> None:
        earlier = load_journal(self.root)
        served_cri = restart is not None and restart.cri_state() is CriState.READY
        with one_interrupt() as ignore_interrupts:
            try:
                # First, so that the next run can finish the work even if this one is killed.
                save_journal(self.root, journal)
                for path, step in steps.items():
                    if read_config(self.root, path) != step.before.text:
                        raise ConfigError(f"someone else has just changed {path}")
                    self._put(path, step.after)
            except (GpunodeError, OSError) as error:
                ignore_interrupts()
                self._undo(steps)
                save_journal(self.root, earlier)
                raise GpunodeError(f"{describe(error)}. Nothing was changed.") from None
            if restart and journal:
                try:
                    restart.restart(journal.incarnation, journal.serves_cri)
                except (GpunodeError, OSError) as error:
                    ignore_interrupts()
                    raise self._rolled_back(restart, journal, steps, served_cri, error) from None
                save_journal(self.root, None)

    def _rolled_back(
        self,
        service: Service,
        journal: Journal,
        steps: Mapping[str, Step],
        served_cri: bool,
        cause: Exception,
    ) -> GpunodeError:
        failed = f"{service.name} did not come back with the new configuration: {describe(cause)}"
        report = [describe(cause) if isinstance(cause, InterruptError) else failed]
        incarnation = service.incarnation()
        try:
            if kept := self._undo({**steps, **journal.steps}):
                report.append(f"Someone else has changed {listed(kept)} since, so it was kept")
            service.restart(incarnation, served_cri)
        except (GpunodeError, OSError) as error:
            report.append(f"THE ROLLBACK FAILED TOO: {describe(error)}")
        else:
            report.append(f"The change was rolled back, and it {service.cri_state().value} again")
        save_journal(self.root, None)
        report.append(f"See `journalctl -u {service.runtime.unit}`")
        return GpunodeError(" ".join(f"{sentence.rstrip('.')}." for sentence in report))

    def _undo(self, steps: Mapping[str, Step]) -> list[str]:
        """Returns the files that were left alone, because they hold someone else's edit."""
        kept = []
        for path, step in reversed(list(steps.items())):
            if read_config(self.root, path) in (step.after.text, step.before.text):
                self._put(path, step.before)
            else:
                kept.append(path)
        return kept

    def _put(self, path: str, state: FileState) -> None:
        """A file is on record whenever it holds anything of ours, so a crash loses no original."""
        known: Original | None = self.originals.files.get(path)
        if state.record and state.record != known:
            self.originals.remember(path, state.record)
        file = self.root.path(path)
        if state.text is None:
            file.unlink(missing_ok=True)
            for directory in known.made_directories if known else ():
                with contextlib.suppress(OSError):  # Someone else has put files there since.
                    self.root.path(directory).rmdir()
        elif state.text != read_config(self.root, path):
            make_public_directory(file.parent)
            write_atomically(file, state.text)
        if known and state.record is None:
            self.originals.remember(path, None)

"""The report of what a command changed on the host, or would change in a dry run."""

import difflib
from dataclasses import dataclass, field


@dataclass(frozen=True)
class FileChange:
    """A file's text before and after a change. None means that the file is absent."""

    path: str
    before: str | None
    after: str | None

    @property
    def diff(self) -> str:
        # The diff has no context lines, since they may hold a container registry's password.
        lines = difflib.unified_diff(
            (self.before or "").splitlines(),
            (self.after or "").splitlines(),
            "/dev/null" if self.before is None else self.path,
            "/dev/null" if self.after is None else self.path,
            n=0,
            lineterm="",
        )
        return "\n".join(lines)


@dataclass
class Changes:
    """A command's changed files, other actions, and messages for the user."""

    files: list[FileChange] = field(default_factory=list)
    # Each action is in the imperative, such as "restart containerd.service", so that it reads both
    # as a plan ("Would restart ...") and as a record.
    actions: list[str] = field(default_factory=list)
    # What the user should know, in whole sentences.
    notes: list[str] = field(default_factory=list)
    # What is left for the user to do, in whole sentences.
    warnings: list[str] = field(default_factory=list)
    reboot_needed: bool = False

    @property
    def changed(self) -> bool:
        return bool(self.files or self.actions)

    def __add__(self, other: "Changes") -> "Changes":
        return Changes(
            self.files + other.files,
            self.actions + other.actions,
            self.notes + other.notes,
            self.warnings + other.warnings,
            self.reboot_needed or other.reboot_needed,
        )

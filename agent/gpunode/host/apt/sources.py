"""Builds the apt sources file that adds repositories to those that the host already lists."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gpunode.host.apt.keys import format_signed_by
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root

MAIN_FILE = "/etc/apt/sources.list"
DIRECTORY = "/etc/apt/sources.list.d"
LOCAL_SCHEMES = ("file:", "copy:")
TRUST_FIELDS = ("Signed-By", "Trusted")


@dataclass(frozen=True)
class Repository:
    """One entry of apt's sources. `trust` holds those of TRUST_FIELDS that the entry sets."""

    uri: str
    suite: str
    components: tuple[str, ...]
    trust: Mapping[str, str] = field(default_factory=dict)

    @property
    def release(self) -> tuple[str, str]:
        """The URI and suite. They identify one signed Release file, which all components share."""
        return self.uri.rstrip("/"), self.suite


def parse_repository(text: str) -> Repository:
    """Parses `URI SUITE [COMPONENT...]`. Raises GpunodeError if it is malformed."""
    words = text.split()
    if re.search(r"//[^/\s]*@", text):
        raise GpunodeError(
            "a repository's URI contains a login: put the login in /etc/apt/auth.conf.d instead"
        )
    is_plain = text.isprintable() and "#" not in text
    if len(words) < 2 or not is_plain or not re.match(r"[a-z][a-z0-9+]*:/", words[0]):
        raise GpunodeError(f"{text!r} is not of the form 'URI SUITE [COMPONENT...]'")
    uri, suite, *components = words
    if suite.endswith("/") == bool(components):
        raise GpunodeError(
            f"{text!r} needs either a suite and its components, or the directory of a flat "
            "repository, which ends with a slash (such as ./) and has no components"
        )
    return Repository(uri, suite, tuple(components))


def render_sources(
    root: Root, own_file: str, repositories: Sequence[Repository], keys: Sequence[bytes]
) -> str:
    """Returns the text that `own_file` needs for the host to have these repositories.

    The text is empty if the host's other sources files already list all of them.
    """
    existing = list(_host_repositories(root, own_file))
    stanzas = []
    for repository in repositories:
        same_release = [entry for entry in existing if entry.release == repository.release]
        present = {component for entry in same_release for component in entry.components}
        components = [name for name in repository.components if name not in present]
        if same_release and not components:
            continue
        fields = {
            "Types": "deb",
            "URIs": repository.uri,
            "Suites": repository.suite,
            "Components": " ".join(components),
            # apt stops working altogether if two entries for one release differ in their trust.
            **(same_release[0].trust if same_release else _new_trust_fields(repository, keys)),
        }
        stanzas.append(_render_stanza(fields))
    return "\n".join(stanzas)


def _new_trust_fields(repository: Repository, keys: Sequence[bytes]) -> dict[str, str]:
    """Returns the trust fields of a new entry. Only a local repository may go unsigned."""
    if keys:
        return {"Signed-By": format_signed_by(keys)}
    return {"Trusted": "yes"} if repository.uri.startswith(LOCAL_SCHEMES) else {}


def _render_stanza(fields: Mapping[str, str]) -> str:
    lines = (f"{name}: {value}\n" for name, value in fields.items() if value)
    return "".join(lines).replace(": \n", ":\n")


def _host_repositories(root: Root, own_file: str) -> Iterator[Repository]:
    for path in (MAIN_FILE, *(f"{DIRECTORY}/{name}" for name in root.names(DIRECTORY) or ())):
        if path.endswith(".list"):
            yield from _parse_one_line_format(root.read(path) or "")
        elif path.endswith(".sources") and path != own_file:
            yield from _parse_deb822_format(root.read(path) or "")


def _parse_one_line_format(text: str) -> Iterator[Repository]:
    for bracket, rest in re.findall(r"^[ \t]*deb[ \t]+(?:\[(.*?)\])?([^#\n]*)", text, re.M):
        options = dict(option.partition("=")[::2] for option in bracket.split())
        if len(words := rest.split()) >= 2:
            yield Repository(words[0], words[1], tuple(words[2:]), _trust_fields_in(options))


def _parse_deb822_format(text: str) -> Iterator[Repository]:
    for stanza in re.split(r"\n\s*\n", re.sub(r"^#.*\n?", "", text, flags=re.M)):
        pairs = re.findall(r"^([\w-]+):[ \t]*(.*(?:\n[ \t].*)*)", stanza, re.M)
        fields = {name.lower(): value.rstrip() for name, value in pairs}
        is_enabled = fields.get("enabled", "yes").lower() not in ("no", "false")
        if is_enabled and "deb" in fields.get("types", "").split():
            components = tuple(fields.get("components", "").split())
            for uri in fields.get("uris", "").split():
                for suite in fields.get("suites", "").split():
                    yield Repository(uri, suite, components, _trust_fields_in(fields))


def _trust_fields_in(options: Mapping[str, str]) -> dict[str, str]:
    return {name: options[name.lower()] for name in TRUST_FIELDS if name.lower() in options}

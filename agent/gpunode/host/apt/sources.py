"""Repositories to add to those that the host has."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gpunode.host.apt.keys import as_field
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root

MAIN_FILE = "/etc/apt/sources.list"
DIRECTORY = "/etc/apt/sources.list.d"
LOCAL_SCHEMES = ("file:", "copy:")
TRUST_FIELDS = ("Signed-By", "Trusted")


@dataclass(frozen=True)
class Repository:
    uri: str
    suite: str
    components: tuple[str, ...]
    trust: Mapping[str, str] = field(default_factory=dict)

    @property
    def release(self) -> tuple[str, str]:
        """What apt tells repositories apart by. Components share one signed release."""
        return self.uri.rstrip("/"), self.suite


def parse_repository(text: str) -> Repository:
    """From `URI SUITE [COMPONENT...]`."""
    words = text.split()
    if re.search(r"//[^/\s]*@", text):
        raise GpunodeError("a repository's login belongs in /etc/apt/auth.conf.d, not in its URI")
    is_plain = text.isprintable() and "#" not in text
    if len(words) < 2 or not is_plain or not re.match(r"[a-z][a-z0-9+]*:/", words[0]):
        raise GpunodeError(f"{text!r} is not of the form 'URI SUITE [COMPONENT...]'")
    uri, suite, *components = words
    if suite.endswith("/") == bool(components):
        raise GpunodeError(
            f"{text!r}: a suite needs components, unless it is flat and ends with a slash, as ./"
        )
    return Repository(uri, suite, tuple(components))


def render_sources(
    root: Root, own_file: str, repositories: Sequence[Repository], keys: Sequence[bytes]
) -> str:
    """What `own_file` must hold for the host to have these repositories. Empty if it has them."""
    existing = list(_host_repositories(root, own_file))
    stanzas = []
    for repository in repositories:
        same = [each for each in existing if each.release == repository.release]
        listed = {component for each in same for component in each.components}
        components = [each for each in repository.components if each not in listed]
        if same and not components:
            continue
        fields = {
            "Types": "deb",
            "URIs": repository.uri,
            "Suites": repository.suite,
            "Components": " ".join(components),
            # apt stops working altogether if two entries for one release differ in their trust.
            **(same[0].trust if same else _trust(repository, keys)),
        }
        stanzas.append(_stanza(fields))
    return "\n".join(stanzas)


def _trust(repository: Repository, keys: Sequence[bytes]) -> dict[str, str]:
    if keys:
        return {"Signed-By": as_field(keys)}
    return {"Trusted": "yes"} if repository.uri.startswith(LOCAL_SCHEMES) else {}


def _stanza(fields: Mapping[str, str]) -> str:
    lines = (f"{name}: {value}\n" for name, value in fields.items() if value)
    return "".join(lines).replace(": \n", ":\n")


def _host_repositories(root: Root, own_file: str) -> Iterator[Repository]:
    for path in (MAIN_FILE, *(f"{DIRECTORY}/{name}" for name in root.names(DIRECTORY) or ())):
        if path.endswith(".list"):
            yield from _parse_lines(root.read(path) or "")
        elif path.endswith(".sources") and path != own_file:
            yield from _parse_stanzas(root.read(path) or "")


def _parse_lines(text: str) -> Iterator[Repository]:
    for bracket, rest in re.findall(r"^[ \t]*deb[ \t]+(?:\[(.*?)\])?([^#\n]*)", text, re.M):
        options = dict(option.partition("=")[::2] for option in bracket.split())
        if len(words := rest.split()) >= 2:
            yield Repository(words[0], words[1], tuple(words[2:]), _trust_among(options))


def _parse_stanzas(text: str) -> Iterator[Repository]:
    for stanza in re.split(r"\n\s*\n", re.sub(r"^#.*\n?", "", text, flags=re.M)):
        pairs = re.findall(r"^([\w-]+):[ \t]*(.*(?:\n[ \t].*)*)", stanza, re.M)
        fields = {name.lower(): value.rstrip() for name, value in pairs}
        is_enabled = fields.get("enabled", "yes").lower() not in ("no", "false")
        if is_enabled and "deb" in fields.get("types", "").split():
            components = tuple(fields.get("components", "").split())
            for uri in fields.get("uris", "").split():
                for suite in fields.get("suites", "").split():
                    yield Repository(uri, suite, components, _trust_among(fields))


def _trust_among(options: Mapping[str, str]) -> dict[str, str]:
    return {name: options[name.lower()] for name in TRUST_FIELDS if name.lower() in options}

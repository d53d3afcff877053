"""Adding repositories to the apt sources that a host already has."""

import pytest

from gpunode.host.apt.sources import parse_repository, render_sources
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root

MIRROR = "http://mirror.invalid/debian"
OWN_FILE = "/etc/apt/sources.list.d/own.sources"
STANZA = f"Types: deb\nURIs: {MIRROR}\nSuites: trixie\n"


def render(root, file, text):
    (root / "etc/apt/sources.list.d").mkdir(parents=True)
    (root / "etc/apt" / file).write_text(text)
    wanted = parse_repository(f"{MIRROR} trixie main non-free")
    return render_sources(Root(root), OWN_FILE, [wanted], [])


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("sources.list", f"deb [arch=amd64 signed-by=/k.gpg] {MIRROR}/ trixie main # non-free\n"),
        (
            "sources.list.d/debian.sources",
            f"Types: deb deb-src\n# A note\nURIs: {MIRROR}\nSuites: trixie-updates\n trixie\n"
            "Components: main\nsigned-by: /k.gpg\n",
        ),
    ],
)
def test_a_repository_that_the_host_lists_keeps_its_key_and_gains_only_components(root, file, text):
    assert render(root, file, text) == f"{STANZA}Components: non-free\nSigned-By: /k.gpg\n"


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("sources.list", f"# deb {MIRROR} trixie main\ndeb-src {MIRROR} trixie main\n"),
        ("sources.list.d/off.sources", f"{STANZA}Components: main\nEnabled: no\n"),
        ("sources.list.d/old.list.save", f"deb {MIRROR} trixie main\n"),
        ("sources.list.d/own.sources", f"{STANZA}Components: main\n"),
    ],
)
def test_inactive_entries_are_ignored_and_a_remote_repository_is_not_marked_trusted(
    root, file, text
):
    assert render(root, file, text) == f"{STANZA}Components: main non-free\n"


@pytest.mark.parametrize(
    "text",
    [
        "",
        MIRROR,
        f"deb {MIRROR} trixie main",
        f"{MIRROR} trixie",
        f"{MIRROR} ./ main",
        f"{MIRROR} trixie main\nTrusted: yes",
        "https://user:secret@mirror.invalid/debian trixie main",
    ],
)
def test_a_malformed_repository_is_refused(text):
    with pytest.raises(GpunodeError) as error:
        parse_repository(text)
    assert "secret" not in str(error.value)

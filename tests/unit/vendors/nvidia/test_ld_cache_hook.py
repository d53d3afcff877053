"""The hook's edits of an ld cache, checked with glibc's own ldconfig."""

import json
import os
import shutil
import struct
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunode.vendors.nvidia.hook import compat, ld_cache
from gpunode.vendors.nvidia.hook.main import update_cache
from gpunode.vendors.nvidia.hook.rootfs import MAX_NAMES, RootFs
from helpers.tools import need
from lab.support import run

LDCONFIG = "/sbin/ldconfig"
HOST_LIBCUDA, COMPAT_LIBCUDA = "/host/libcuda.so.1", "/usr/local/cuda/compat/libcuda.so.1"
NOTE = """
struct {{ int sizes[3]; char owner[20], text[100]; }} note
__attribute__((section(".note.cuda.fwd_compatibility"), aligned(4))) =
{{{{19, 100, 1}}, "NVIDIA Corporation", {text}}};
"""


def build_library(path, soname, source="int x;"):
    need("cc")
    path.parent.mkdir(parents=True, exist_ok=True)
    run("cc", "-shared", f"-Wl,-soname,{soname}", "-o", path, "-xc", "-", input=source)


def make_cache(image, *directories, cache_format="new"):
    """Writes an ld cache of this machine's libraries and those in the directories."""
    (image / "etc").mkdir(exist_ok=True)
    options = "-X", "-i", "-c", cache_format, "-C", image / "etc/ld.so.cache"
    run(LDCONFIG, *options, *directories)


def entries(image):
    lines = run(LDCONFIG, "-p", "-C", image / "etc/ld.so.cache").stdout.splitlines()
    return [line.strip() for line in lines if "=>" in line]


def chosen_libcuda(image, host_version):
    update_cache(RootFs(str(image)), [HOST_LIBCUDA], host_version)
    [path] = (line.split()[-1] for line in entries(image) if line.startswith("libcuda.so.1 "))
    return path


def add_compat(image, version, note=None):
    library = image / f"usr/local/cuda/compat/libcuda.so.{version}"
    source = "int x;" if note is None else NOTE.format(text=json.dumps(note))
    build_library(library, "libcuda.so.1", source)
    if not (link := library.with_name("libcuda.so.1")).exists():
        link.symlink_to(library.name)
    make_cache(image)
    return library


@pytest.mark.parametrize("cache_format", ["new", "compat"])
def test_the_result_is_what_ldconfig_itself_would_write(root, cache_format):
    added = ["libcuda.so.1", "libc.so.10", "libc9.so", "libGLX_nvidia.so.0", "liba.so", "libzz.so"]
    for name in added:
        build_library(root / "driver" / name, name)
    make_cache(root, root / "driver")
    expected = entries(root)
    make_cache(root, cache_format=cache_format)

    update_cache(RootFs(str(root)), [f"{root}/driver/{name}" for name in added], None)

    assert [line.split()[0] for line in entries(root)] == [line.split()[0] for line in expected]
    assert {line for line in expected if str(root) in line} < set(entries(root))
    assert (root / "etc/ld.so.cache").stat().st_mode & 0o777 == 0o644


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the level is x86's")
def test_libraries_for_newer_processors_keep_their_entries(root):
    build_library(root / "own/glibc-hwcaps/x86-64-v3/libfast.so.1", "libfast.so.1")
    build_library(root / "own/libfast.so.1", "libfast.so.1")
    make_cache(root, root / "own")
    before = [line for line in entries(root) if "libfast" in line]
    assert 'hwcap: "x86-64-v3"' in before[0]

    assert chosen_libcuda(root, None) == HOST_LIBCUDA
    assert [line for line in entries(root) if "libfast" in line] == before


@pytest.mark.parametrize(
    ("version", "note", "host", "expected"),
    [
        ("570.10", None, "550.163.01", COMPAT_LIBCUDA),
        ("550.200", None, "550.163.01", HOST_LIBCUDA),
        ("535.10", None, "550.163.01", HOST_LIBCUDA),
        ("570.10", None, None, HOST_LIBCUDA),
        ("575.57.08", '{"driver":[535,550]}', "550.163.01", COMPAT_LIBCUDA),
        ("575.57.08", '{"driver":[535,570]}', "550.163.01", HOST_LIBCUDA),
        ("550.200", '{"driver":[550]}', "550.163.01", COMPAT_LIBCUDA),
        ("550.90.07", '{"driver":[550]}', "550.163.01", HOST_LIBCUDA),
        ("575.57.08", '{"driver":550}', "550.163.01", HOST_LIBCUDA),
        ("575.57.08", "{damaged}", "550.163.01", HOST_LIBCUDA),
    ],
)
def test_compat_is_used_only_if_it_is_newer_and_supports_the_hosts_branch(
    root, version, note, host, expected
):
    add_compat(root, version, note)
    assert chosen_libcuda(root, host) == expected


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda library: library.write_bytes(library.read_bytes()[:70]),
        lambda library: (library.unlink(), os.mkfifo(library)),
        lambda library: shutil.copy(library, library.with_suffix(".11")),
        lambda library: [library.with_name(f"{n}").touch() for n in range(MAX_NAMES)],
    ],
    ids=["cut off", "a fifo", "two versions", "too many files"],
)
def test_an_invalid_compat_directory_is_ignored(root, corrupt):
    corrupt(add_compat(root, "570.10"))
    assert chosen_libcuda(root, "550.1") == HOST_LIBCUDA


def test_a_compat_directory_is_not_looked_for_outside_the_image(root):
    add_compat(root, "570.10")
    (root / "image/usr/local").mkdir(parents=True)
    (root / "image/usr/local/cuda").symlink_to(root / "usr/local/cuda")
    make_cache(root / "image")
    assert chosen_libcuda(root / "image", "550.1") == HOST_LIBCUDA


def test_a_newer_compat_that_only_the_cache_names_stays_in_use(root):
    image = root / "image"
    elsewhere = shutil.copytree(add_compat(root, "570.10").parent, root / "opt", symlinks=True)
    shutil.copytree(elsewhere, image / elsewhere.relative_to("/"), symlinks=True)
    make_cache(image, elsewhere)
    assert chosen_libcuda(image, "550.1") == f"{elsewhere}/libcuda.so.1"
    assert not compat.usable_libraries(RootFs(str(image)), compat.USUAL_DIRECTORY, "550.1")


def crafted_cache(count, text):
    start = ld_cache.HEADER.size + count * ld_cache.ENTRY.size
    header = ld_cache.HEADER.pack(ld_cache.MAGIC, count, len(text), 2, 0)
    return header + ld_cache.ENTRY.pack(0x303, start, start, 0, 0) * count + text


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"not a cache" * 10, "not in glibc's format"),
        (crafted_cache(ld_cache.MAX_ENTRIES + 1, b"a\0"), "more than"),
        (crafted_cache(10_000, b"a" * 4000 + b"\0"), "too long"),
        (crafted_cache(1, b"no end"), "cut off"),
    ],
    ids=["text", "many entries", "shared strings", "no end"],
)
def test_a_cache_that_is_invalid_or_past_a_limit_is_left_as_it_is(root, content, words):
    (root / "etc").mkdir()
    (root / "etc/ld.so.cache").write_bytes(content)
    with pytest.raises(ValueError, match=words):
        update_cache(RootFs(str(root)), [HOST_LIBCUDA], None)
    assert [path.read_bytes() for path in (root / "etc").iterdir()] == [content]


def test_a_huge_cache_is_not_read_to_its_end(root):
    make_cache(root)
    subprocess.run(["truncate", "--size=1T", root / "etc/ld.so.cache"], check=True, timeout=30)
    with pytest.raises(ValueError, match="larger than 2 MiB"):
        update_cache(RootFs(str(root)), [HOST_LIBCUDA], None)


@given(st.dictionaries(st.integers(0, 101), st.integers(0, 255), max_size=4))
def test_a_damaged_cache_is_refused_or_comes_out_valid(damage):
    data = bytearray(crafted_cache(2, b"libx1\0"))
    for position, value in damage.items():
        data[position] = value
    try:
        cache = ld_cache.LdCache(bytes(data))
    except (ValueError, struct.error):
        return
    cache.set("libcuda.so.1", HOST_LIBCUDA)
    assert HOST_LIBCUDA.encode() in ld_cache.LdCache(cache.to_bytes()).to_bytes()

"""Builds the offline bundle, dist/gpunode-offline-VERSION.tar.gz, for hosts with no network."""

import argparse
import hashlib
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
UNWANTED = shutil.ignore_patterns("*.test.yml")


def run(*command: str | Path, directory: Path | None = None) -> str:
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def download_dependencies(package: Path, target: Path, source: str, architecture: str) -> None:
    """Downloads the package's dependencies into `target`, as an apt repository.

    That includes all of them down to libc, since it is unknown which ones the host lacks.
    """
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for subdirectory in ("lists/partial", "archives/partial"):
            (scratch / subdirectory).mkdir(parents=True)
        settings = {
            "Dir::State::Lists": scratch / "lists",
            "Dir::State::Status": "/dev/null",
            "Dir::Cache": scratch,
            "Debug::NoLocking": "true",
            "APT::Sandbox::User": "root",
            "Acquire::Languages": "none",
        }
        if source:
            (scratch / "sources.list").write_text(f"{source}\n")
            settings |= {"Dir::Etc::SourceList": scratch / "sources.list"}
            settings |= {"Dir::Etc::SourceParts": "/dev/null"}
        if architecture:
            settings |= {"APT::Architecture": architecture, "APT::Architectures": architecture}
        # Clear this machine's apt hooks, which are meant for its own package lists and cache.
        (scratch / "apt.conf").write_text("#clear APT::Update;\n#clear DPkg::Post-Invoke;\n")
        apt = ["apt-get", "--yes", f"--config-file={scratch}/apt.conf"]
        apt += [f"--option={key}={value}" for key, value in settings.items()]
        run(*apt, "update", "--error-on=any")
        run(*apt, "install", "--download-only", "--no-install-recommends", package)
        target.mkdir()
        for file in scratch.glob("archives/*.deb"):
            # Drop the version's epoch, since apt would read its %3a as a URL escape.
            shutil.move(file, target / re.sub(r"[0-9]+%3a", "", file.name))
    (target / "Packages").write_text(run("dpkg-scanpackages", ".", directory=target))


def components(tree: Path) -> Iterator[str]:
    """Yields a line of the COMPONENTS file for each Debian package and each Python library."""
    for package in sorted(tree.rglob("*.deb")):
        fields = "--showformat=deb\t${Package}\t${Version}\t${Architecture}"
        yield run("dpkg-deb", "--show", fields, package)
    pins = re.findall(r"^([\w.-]+)==(\S+)", (PROJECT / "requirements/bundle.txt").read_text(), re.M)
    yield from (f"python\t{name}\t{version}\tinside gpunode" for name, version in pins)


def build(output: Path, source: str, architecture: str) -> Path:
    [package] = (PROJECT / "dist").glob("gpunode_*_all.deb")
    version = package.name.split("_")[1]
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch, f"gpunode-offline-{version}")
        shutil.copytree(PROJECT / "monitoring", tree / "monitoring", ignore=UNWANTED)
        collection = output / f"gpunode-gpunode-{version}.tar.gz"
        for file in (package, collection, Path(__file__).with_name("install.sh")):
            shutil.copy(file, tree)
        (tree / "install.sh").chmod(0o755)
        download_dependencies(package, tree / "packages", source, architecture)
        listed = [*components(tree), f"collection\tgpunode.gpunode\t{version}\tall"]
        (tree / "COMPONENTS").write_text("".join(f"{line}\n" for line in listed))
        sums = [
            f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.relative_to(tree)}\n"
            for file in sorted(filter(Path.is_file, tree.rglob("*")))
        ]
        (tree / "SHA256SUMS").write_text("".join(sums))
        with tarfile.open(
            target := output / f"{tree.name}.tar.gz", "w:gz", compresslevel=1
        ) as archive:
            archive.add(tree, tree.name, filter=owned_by_root)
    return target


def owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "root", "root"
    return member


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--output",
        type=Path,
        default=PROJECT / "dist",
        help="the directory to write to, which must contain the built Ansible collection",
    )
    parser.add_argument(
        "--source", default="", help="a sources.list line to use instead of this machine's"
    )
    parser.add_argument(
        "--architecture", default="", help="the hosts' architecture, if not this machine's"
    )
    print(build(**vars(parser.parse_args())))

"""Writes every kind of file that the first release stores, using that release's own code.

Run it with the `agent` directory of commit 17aa4df as PYTHONPATH, and an empty directory as its
argument. Its imports are that commit's, so they must not follow later renames.
"""

import json
import shutil
import subprocess
import sys
import typing
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass, replace
from enum import Enum
from itertools import count, cycle
from pathlib import Path

import yaml
from gpunode.base.board import Board
from gpunode.base.clock import Clock
from gpunode.base.root import Root
from gpunode.cli.takeover import HEADING
from gpunode.daemon.offers import memory
from gpunode.hardware.nvidia import mps, vgpu
from gpunode.hardware.nvidia.mig import record, state
from gpunode.hardware.nvidia.report import MigDevice
from gpunode.pools.handover import Served
from gpunode.takeover import adoption

from gpunode import model
from gpunode.config.settings import ADOPTED_FILE
from gpunode.health import ledger, store
from gpunode.host.originals import Original, Originals
from gpunode.host.tuning import apply
from gpunode.runtime import discovery, journal, ownership
from gpunode.sim import faults, mig, profile
from gpunode.sim.host import SimulatedHost

ADDRESS = "0000:18:00.0"
# A comment in Latin-1 and a DOS line ending, which must both come back byte for byte.
ORIGINAL_BYTES = b"# J\xfcrgen's\r\nfs.inotify.max_user_watches = 8192\n"


def require_complete(values, not_stored=()):
    """Raises unless the values set every field, and use every enum member, that they could hold."""
    used = {part for value in values for part in used_parts(value)}
    if missing := set(possible_parts(type(values[0]))) - used - set(not_stored):
        raise SystemExit(f"the sample state leaves out {sorted(missing)}")


def possible_parts(annotation):
    if arguments := typing.get_args(annotation):
        for argument in arguments:
            yield from possible_parts(argument)
    elif is_dataclass(annotation):
        for name, field_type in typing.get_type_hints(annotation).items():
            yield f"{annotation.__name__}.{name}"
            yield from possible_parts(field_type)
    elif isinstance(annotation, type) and issubclass(annotation, Enum):
        yield from (f"{annotation.__name__}.{member.name}" for member in annotation)


def used_parts(value):
    if is_dataclass(value):
        for field in fields(value):
            content = getattr(value, field.name)
            default = field.default if field.default_factory is MISSING else field.default_factory()
            # A required field that is empty would not show its loss either.
            if content != default and (content or default is not MISSING):
                yield f"{type(value).__name__}.{field.name}"
            yield from used_parts(content)
    elif isinstance(value, Enum):
        yield f"{type(value).__name__}.{value.name}"
    elif isinstance(value, Mapping | tuple | list):
        for content in value.values() if isinstance(value, Mapping) else value:
            yield from used_parts(content)


def put_file(root, host_path, content, mode=0o644):
    path = root.path(host_path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    path.chmod(mode)
    return path


def write_ledger(root):
    entries = [
        ledger.Entry(f"xid.{number}", "from the log", 1.7e9 + number, action, withdrawal)
        for number, action, withdrawal in zip(count(48), model.Action, cycle(model.Withdrawal))
    ]
    entries[1] = replace(entries[1], instance=3, by_override=True, polled=True, fix="Reload it.")
    entries[2] = replace(entries[2], clean_since=812.5, awaits_reset=True, proof="it was reset")
    partition = model.Slice("MIG-a", 1, 3, "1g.10gb", ("/dev/nvidia-caps/cap30",), {"sm": "14"})
    gpu = ledger.Record(
        vendor="nvidia",
        id="GPU-a",
        pci_address=ADDRESS,
        serial="1650000000001",
        product="NVIDIA H100",
        index=5,
        memory_bytes=80 << 30,
        numa_node=1,
        makeup=model.Makeup(True, (partition,), {"0000:2a:00.0": 18}, {"clique": "1"}),
        expected=False,
        entries=tuple(entries),
        event_counts={"xid.48": 2},
        baseline={"pcie.width": 16},
        waived=("memory.remap_failed",),
        identified=True,
        in_service=True,
        heard={"xid.94": 4},
        excused={"ecc.uncorrected": "1"},
        bad_polls={"gpu.hot": 6},
        outages=(100.5, 200.25),
    )
    history = [
        model.Happening(kind, "xid.48", "seen", 1.7e9, 1.8e9, number, blame=blame, action=action)
        for number, kind, blame, action in zip(
            count(1), model.health.Kind, cycle(model.Blame), cycle(model.Action)
        )
    ]
    history[0] = replace(history[0], gpu_id=gpu.id, serial=gpu.serial, pci_address=ADDRESS)
    history[1] = replace(history[1], count=7, instance=3, next_step="Reset it.", pods=("ml/job",))
    history[2] = replace(history[2], process="trainer (pid 4242)", pods=None)
    whole = ledger.Ledger(
        boot_id="7b968a6d-c8aa-45e1-9e07-e1e51be99c31",
        boot_seen_at=12.5,
        log_position=9001,
        maintenance=model.Maintenance("new firmware", 1.9e9, 3600.5),
        records=(gpu, ledger.Record("amd", pci_address="0000:03:00.0")),
        history=tuple(history),
        last_number=len(history),
    )
    require_complete([whole])
    files = store.Store(root)
    text = files.encode(whole)
    files.write_copy(text)
    files.write(text)


def write_offers(root):
    served = {
        f"GPU-{index}": Served(
            f"GPU-{index}",
            str(index),
            model.Terms(f"nvidia.com/gpu.{sharing.value}", sharing, index + 1),
            (f"/dev/nvidia{index}",),
        )
        for index, sharing in enumerate(model.Sharing)
    }
    remembered = memory.Remembered("inference", served | {"MIG-a": Served("GPU-a", "5:1")})
    require_complete([remembered])
    machine = SimulatedHost(root.directory).machine("t4")
    path = replace(machine, store=store.Store(root)).offers_file
    memory.Memory(path, Board(model.Status(model.Snapshot())), Clock())._write(remembered)


def write_originals(root):
    put_file(root, "/etc/sysctl.d/90-gpunode.conf", ORIGINAL_BYTES)
    originals = Originals(root, apply.OWNER)
    originals.write("/etc/sysctl.d/90-gpunode.conf", "fs.inotify.max_user_watches = 1048576\n")
    originals.write("/etc/modules-load.d/gpunode.conf", "overlay\n")
    require_complete(list(originals.files.values()))


def write_runtime_state(root):
    choice = discovery.Choice("/etc/k8s.toml", "k8s.service", "/run/k8s.sock")
    require_complete([choice])
    Originals(root, ownership.OWNER).write(discovery.CHOICE_FILE, choice.as_text())

    edited = Original("version = 2\n", "version = 2\n# edited\n", [])
    created = Original(None, "version = 3\n", ["/etc/k8s.d"])
    steps = {
        path: journal.Step(
            journal.FileState(original.before, None), journal.FileState(original.written, original)
        )
        for path, original in {"/etc/k8s.toml": edited, "/etc/k8s.d/gpunode.toml": created}.items()
    }
    pending = journal.Journal("1234 5678", True, steps)
    require_complete([pending])
    journal.save_journal(root, pending)


def write_mig_layouts(root):
    instances = (state.Instance("3g.40gb", 4, (1, 2)),)
    targets = {
        ADDRESS: state.Target(True, {"1c.3g.40gb": 1, "2c.3g.40gb": 1}, instances),
        "0000:2a:00.0": state.Target(False),
    }
    require_complete(list(targets.values()))
    record.store(root, targets)


def write_adopted_config(root):
    """Writes each kind of setting that `gpunode takeover adopt` can choose."""
    names = {"GPU-a": "nvidia.com/gpu", "GPU-b": "nvidia.com/gpu", "amd-0": "amd.com/gpu"}
    units = [model.Unit(key, key, "0", name) for key, name in names.items()]
    wanted = {
        "GPU-a": model.Terms("nvidia.com/gpu.shared", model.Sharing.TIME_SLICING, 4),
        "amd-0": model.Terms("amd.com/mi300x"),
    }
    settings = {key: value for choices in adoption.NAMINGS for key, value in choices[-1].items()}
    settings["pools"] = list(adoption._pools(units, wanted, is_whole=True))
    put_file(root, ADOPTED_FILE, (HEADING + yaml.safe_dump(settings, sort_keys=False)).encode())


def write_vgpu_copy(root):
    space = bytearray(vgpu.SIZE)
    space[vgpu.FIRST_CAPABILITY] = 0x40
    space[0x40:0x45] = bytes([vgpu.VENDOR_SPECIFIC, 0, 5]) + b"VF"
    source = put_file(root, f"/sys/bus/pci/devices/{ADDRESS}/config", bytes(space))
    vgpu.keep_copies(root, [ADDRESS])
    # The agent has no privilege to read the source, so the copy is all that it has.
    source.unlink()


def write_mps_limits(root):
    put_file(root, f"/usr/bin/{mps.CONTROL}", b"#!/bin/sh\necho 25.0\n", 0o755)
    systemctl = put_file(root, "/usr/bin/systemctl", b"#!/bin/sh\n", 0o755)
    mps.Mps(root).keep_running(model.Gpu("GPU-a", 0, memory_bytes=80 << 30), replicas=4)
    systemctl.unlink()


def write_simulated_faults(root):
    device = MigDevice("MIG-a", 1, 2, 3, 2, 20096, 1, "+me", "a name", 42, 4, 5, 6, 7, 8)
    injected = faults.Faults(
        module_loaded=False,
        library_installed=False,
        library_version="550.54.15",
        calls=(faults.CallFault(faults.HANG, "nvmlInit*", 1),),
        readings=(faults.Reading("remap_failed", True, 2),),
        unlisted=(3,),
        removed=(4,),
        replaced=(5,),
        destroyed=("MIG-b",),
        jobs=(faults.Job(4242, 6, 2, 1 << 20),),
        files=(faults.FileChange("gpu_busy_percent", "9", 7),),
        divisions=(mig.Division(1, True, True, (mig.GpuInstance(1, 2, 4, (device,)),)),),
    )
    require_complete([injected])
    path = SimulatedHost(root.directory)._faults_file
    path.parent.mkdir(parents=True)
    faults.store_faults(path, injected)


def example_of(schema, numbers):
    """Returns a document that has every key which the schema allows."""
    if choices := schema.get("enum") or schema.get("examples"):
        return choices[-1]
    if "properties" in schema:
        return {key: example_of(part, numbers) for key, part in schema["properties"].items()}
    match schema["type"]:
        case "object":
            return {"1": example_of(schema["additionalProperties"], numbers)}
        case "array":
            return [example_of(schema["items"], numbers)]
        case "string":
            return f"text {next(numbers)}"
        case "boolean":
            return True
    return min(next(numbers), schema.get("maximum", sys.maxsize))


def write_profiles(directory):
    """Writes each simulator profile to `given`, and what this release makes of it to `saved`."""
    given, saved = directory / "given", directory / "saved"
    shutil.copytree(profile.BUILT_IN, given)
    saved.mkdir()

    complete = example_of(json.loads(profile.SCHEMA_FILE.read_text()), count(5))
    complete["amd"]["gpus"][0] |= {"pci_address": "0000:03:00.0", "table": {"hotspot": [80]}}
    [device] = (devices := complete["nvidia"]["gpus"][0]["mig_devices"])
    for index, suffix in enumerate(["", "+me", "+me.all", "-me"]):
        devices.append(device | {"uuid": f"MIG-{index}", "index": index, "suffix": suffix})
    (given / "complete.yaml").write_text(yaml.safe_dump(complete))
    require_complete([profile.load_profile(given / "complete.yaml")], ["PciDevice.driver"])

    host = SimulatedHost(directory / "host")
    nvidia, amd = (profile.load_profile(given / f"{name}.yaml") for name in ("a100-mig", "mi300x"))
    host.install(replace(nvidia, amd=replace(amd.amd, gpus=amd.amd.gpus[:1])))
    for vendor in host.vendors:
        list(vendor.prepare(dry_run=False))
    put_file(host.root, "/etc/gpunode/config.yaml", b"simulate: a100-mig\n")
    command = [sys.executable, "-m", "gpunode", "--root", host.root.directory, "capture"]
    subprocess.run([*command, "--output", given / "captured.yaml"], check=True, timeout=60)

    for path in given.iterdir():
        (saved / path.name).write_text(profile.dump_profile(profile.load_profile(path)))


def main(directory):
    root = Root(directory / "host")
    write_ledger(root)
    write_offers(root)
    write_originals(root)
    write_runtime_state(root)
    write_mig_layouts(root)
    write_adopted_config(root)
    write_vgpu_copy(root)
    write_mps_limits(root)
    write_simulated_faults(root)
    write_profiles(directory / "profiles")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

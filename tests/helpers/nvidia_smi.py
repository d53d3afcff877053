"""A stand-in nvidia-smi that describes a simulator profile in the format of driver 590."""

import json
import sys
import uuid

from gpunode.vendors.nvidia.crosscheck.smi import OTHER_OPTIONS, parse_sample
from gpunode.vendors.nvidia.topology import profile_name

PROGRAM = """\
#!{python} -IS
import json, sys
answers, question = json.loads({answers!r}), " ".join(sys.argv[1:])
if not question.startswith("--query-gpu="):
    print(answers["texts"][question])
    sys.exit()
fields = sys.argv[1].partition("=")[2].split(",")
for field in fields:
    if field not in answers["rows"][0]:
        print(f'Field "{{field}}" is not a valid field to query.\\n')
        sys.exit(2)
for row in [dict(zip(fields, fields)), *answers["rows"]]:
    print(", ".join(row[field] for field in fields))
"""
YES_NO, ON_OFF = ("No", "Yes"), ("Disabled", "Enabled")
ARCHITECTURES = {"7.0": "Volta", "7.5": "Turing", "8.0": "Ampere", "8.9": "Ada Lovelace"}
JOB = "/home/someone/secret-training-run"


def install_nvidia_smi(path, profile, changes=None, unknown=()):
    """Writes the program. `changes` overrides fields of --query-gpu; it rejects `unknown` ones."""
    rows = [row | (changes or {}) for row in table(profile)]
    rows = [{name: text for name, text in row.items() if name not in unknown} for row in rows]
    outputs = json.dumps({"rows": rows, "texts": texts(profile)})
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(PROGRAM.format(python=sys.executable, answers=outputs))
    path.chmod(0o755)


def smi_sample(profile, changes=None):
    rows = [row | (changes or {}) for row in table(profile)]
    lines = [", ".join(rows[0]), *(", ".join(row.values()) for row in rows)]
    return parse_sample(list(rows[0]), "\n".join(lines), texts(profile))


def _values(gpu):
    return {**vars(gpu.telemetry), **vars(gpu.structure), **gpu.meters.numbers, **gpu.meters.texts}


def _formatter(gpu, absent):
    def show(name, form="{}", divisor=None):
        if (value := _values(gpu).get(name)) is None:
            return absent
        if isinstance(form, tuple):
            return form[value]
        return form.format(value / divisor if divisor else value)

    return show


def _bus_id(address):
    return address.upper().zfill(16)


def table(profile):
    return [_row(profile, index, gpu) for index, gpu in enumerate(profile.gpus)]


def _row(profile, index, gpu):
    show = _formatter(gpu, "[N/A]")
    return {
        "index": str(index),
        "uuid": gpu.identity.uuid,
        "name": gpu.identity.name or "[N/A]",
        "pci.bus_id": _bus_id(gpu.identity.pci_address) if gpu.identity.pci_address else "[N/A]",
        "driver_version": profile.driver_version,
        "vbios_version": show("vbios_version"),
        "inforom.img": show("inforom_image"),
        "inforom.oem": show("oem_inforom"),
        "inforom.ecc": show("ecc_inforom"),
        "inforom.pwr": show("power_inforom"),
        "compute_cap": show("compute_capability"),
        "persistence_mode": show("persistence_mode", ON_OFF),
        "mig.mode.current": show("mig_mode", ON_OFF),
        "gpu_recovery_action": show("recovery_action", ("None", "Reset", "Reboot")),
        "pcie.link.gen.current": show("pcie_generation"),
        "pcie.link.width.current": show("pcie_width"),
        "pcie.link.width.max": show("pcie_max_width"),
        "fan.speed": show("fan_percent", "{} %"),
        "pstate": show("performance_state", "P{}"),
        "clocks_throttle_reasons.active": show("clock_event_reasons", "0x{:016X}"),
        "clocks_event_reasons_counters.sw_power_cap": show("power_violation_ns", "{:.0f} us", 1e3),
        "clocks_event_reasons_counters.sync_boost": show(
            "sync_boost_violation_ns", "{:.0f} us", 1e3
        ),
        **{
            f"memory.{part}": show(f"memory_{part}_bytes", "{:.0f} MiB", 2**20)
            for part in ("total", "reserved", "used", "free")
        },
        **{
            f"utilization.{part}": show(name, "{} %")
            for part, name in (
                ("gpu", "gpu_utilization_percent"),
                ("memory", "memory_utilization_percent"),
                ("encoder", "encoder_percent"),
                ("decoder", "decoder_percent"),
            )
        },
        "ecc.errors.corrected.volatile.total": show("ecc_single_volatile"),
        "ecc.errors.corrected.aggregate.total": show("ecc_single_aggregate"),
        "ecc.errors.uncorrected.volatile.total": show("uncorrected_ecc_errors"),
        "ecc.errors.uncorrected.aggregate.total": show("ecc_double_aggregate"),
        "retired_pages.single_bit_ecc.count": show("pages_retired_single"),
        "retired_pages.double_bit.count": show("pages_retired_double"),
        "retired_pages.pending": show("retirement_pending", YES_NO),
        "temperature.gpu": show("temperature_celsius"),
        "temperature.memory": show("memory_celsius"),
        "power.draw": show("power_milliwatts", "{:.2f} W", 1e3),
        "power.limit": show("power_limit_milliwatts", "{:.2f} W", 1e3),
        "clocks.current.sm": show("sm_clock_mhz", "{} MHz"),
        "clocks.current.memory": show("memory_clock_mhz", "{} MHz"),
    }


def texts(profile):
    cuda = profile.cuda_version
    head = {
        "Driver Version": profile.driver_version,
        "CUDA Version": f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else "N/A",
    }
    outputs = dict.fromkeys(OTHER_OPTIONS, "")
    outputs["-q"] = "\n==============NVSMI LOG==============\n\n" + _indented(head.items(), 0)
    if profile.gpus[0].meters.texts.get("nvml_version"):
        outputs["--version"] = (
            f"NVML version        : {profile.driver_version.rpartition('.')[0]}\n"
        )
    for index, gpu in enumerate(profile.gpus):
        outputs["-q"] += f"GPU {_bus_id(gpu.pci.address)}\n{_indented(_details(gpu), 1)}\n"
        for request, lines in _listings(gpu).items():
            outputs[request] += f"GPU {index}: {gpu.identity.name} (UUID: {gpu.identity.uuid})\n"
            outputs[request] += "".join(f"{line}\n" for line in lines)
    return outputs


def _listings(gpu):
    values, size = _values(gpu), gpu.telemetry.memory_total_bytes
    counters = {"Replay": "replays", "Recovery": "recoveries", "CRC": "flit_errors"}
    return {
        "-L": [
            f"  MIG {profile_name(device, size):<11} Device {device.index:2}: (UUID: {device.uuid})"
            for device in gpu.structure.mig_devices
        ],
        "nvlink -s": [
            f"\t Link {link}: {'26.562 GB/s' if link < values['nvlinks_up'] else '<inactive>'}"
            for link in range(values["nvlink_count"] or 0)
        ],
        "nvlink -p": [
            f"\t Link {link}: {_bus_id(peer)}" for link, peer in enumerate(values["nvlink_peers"])
        ],
        "nvlink -e": [
            f"\t Link {link}: {word} Errors: {values[f'nvlink_{name}'] // 2}"
            for link in range(2)
            for word, name in counters.items()
            if f"nvlink_{name}" in values
        ],
    }


def _details(gpu):
    show = _formatter(gpu, "N/A")
    cluster, _, clique = (gpu.structure.clique or f"{uuid.UUID(int=0)}.0").partition(".")
    rows = {
        "Correctable Error": show("rows_remapped_corrected"),
        "Uncorrectable Error": show("rows_remapped_uncorrected"),
        "Pending": show("remap_pending", YES_NO),
        "Remapping Failure Occurred": show("remap_failed", YES_NO),
    }
    licence = {"License Status": show("vgpu_licensed", ("Unlicensed", "Licensed (Expiry: N/A)"))}
    yield "Product Brand", show("brand")
    yield "Product Architecture", ARCHITECTURES.get(gpu.structure.compute_capability, "Hopper")
    for device in gpu.structure.mig_devices:
        yield "MIG Device", _mig_details(gpu, device)
    yield from {
        "Serial Number": gpu.identity.serial or "N/A",
        "GPU UUID": gpu.identity.uuid,
        "GPU PDI": "0x5ec2e7c0ffee1234",
        "Minor Number": gpu.identity.minor,
        "GPU Virtualization Mode": {"Virtualization Mode": "Pass-Through"},
        "vGPU Software Licensed Product": licence,
        "PCI": {
            "Base Classcode": hex(gpu.pci.class_code >> 16),
            "Sub Classcode": hex(gpu.pci.class_code >> 8 & 255),
            "Replays Since Reset": show("pcie_replays"),
        },
        "ECC Errors": {
            "Aggregate": {"SRAM Threshold Exceeded": show("sram_threshold_exceeded", YES_NO)},
            "Unrepairable Memory": show("unrepairable_memory", YES_NO),
        },
        "Remapped Rows": "N/A" if set(rows.values()) == {"N/A"} else rows,
        "Fabric": {
            "State": show("fabric_state", ("N/A", "Not Started", "In Progress", "Completed")),
            "Status": show("fabric_status", ("Success", "Uninitialized")),
            "CliqueId": clique,
            "ClusterUUID": cluster,
            "Health": {"Summary": show("fabric_health", ("N/A", "Healthy", "Unhealthy"))},
        },
        "Processes": {"Process ID": 4242, "Name": JOB},
        "Capabilities": {"EGM": "disabled"},
    }.items()


def _mig_details(gpu, device):
    meters = gpu.meters.instances.get(str(device.gpu_instance), {})
    used = meters.get("memory_used_bytes", 0) >> 20
    sizes = {"Total": device.memory_mib, "Reserved": 0, "Used": used}
    sizes["Free"] = device.memory_mib - used
    shared = {
        "Multiprocessor count": device.multiprocessors,
        "Copy Engine count": device.copy_engines,
        "Encoder count": device.encoders,
        "Decoder count": device.decoders,
        "OFA count": device.ofa_engines,
        "JPG count": device.jpeg_engines,
    }
    return {
        "Index": device.index,
        "GPU Instance ID": device.gpu_instance,
        "Compute Instance ID": device.compute_instance,
        "Device Attributes": {"Shared": shared},
        "Shared FB Memory Usage": {name: f"{size} MiB" for name, size in sizes.items()},
    }


def _indented(pairs, depth):
    return "".join(
        f"{'    ' * depth}{name}\n{_indented(value.items(), depth + 1)}"
        if isinstance(value, dict)
        else f"{'    ' * depth + name:<54} : {value}\n"
        for name, value in pairs
    )

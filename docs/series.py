"""Prints series.md from the tables that the exporter works by."""

from gpunode.exporter.catalogue import CATALOGUE
from gpunode.vendors.amd.metrics import SERIES
from gpunode.vendors.amd.ras import BLOCKS
from gpunode.vendors.nvidia.fields import FIELDS


def quoted(names: list[str] | tuple[str, ...]) -> str:
    return ", ".join(f"`{name}`" for name in names)


print("""\
# Series

`make docs` generates this page from the code. [metrics.md](metrics.md) has the rest.

## Our own

| Series | Type | Labels | Meaning |
|---|---|---|---|""")
for metric, labels in CATALOGUE.items():
    print(f"| `{metric.name}` | {metric.kind} | {quoted(labels)} | {metric.help} |")

print("""
## dcgm-exporter's

One marked * is in the default set. A counters file may also use the other names.

| Field | Type | Meaning | Other names |
|---|---|---|---|""")
for field in FIELDS:
    metric, mark = field.metric, " \\*" * field.is_default
    print(f"| `{metric.name}`{mark} | {metric.kind} | {metric.help} | {quoted(field.aliases)} |")

print("""
## AMD's exporter's

All are gauges. `gpu_ecc_KIND_BLOCK` counts errors, where KIND is `correct`, `uncorrect` or
`deferred`, and BLOCK is `total` or one of""")
print(f"{quoted(BLOCKS)}.\n\n| Series | Further labels | Meaning |\n|---|---|---|")
for name, (text, further) in SERIES.items():
    if not name.startswith("gpu_ecc_"):
        print(f"| `{name}` | {quoted(further.split())} | {text} |")

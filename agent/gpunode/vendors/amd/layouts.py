"""Where each revision of the `gpu_metrics` table keeps the fields that gpunode uses.

Revisions 1.0 to 1.5, 2.x and 3.0 follow Linux 6.12. The others have not been checked against a real
table.
"""

import struct
from dataclasses import dataclass, field

Fields = dict[str, tuple[int, struct.Struct]]
PARTITIONS = 8


@dataclass(frozen=True)
class TableLayout:
    """The size of one revision of the table, and the offset and format of each field."""

    size: int
    fields: Fields
    # Each partition has a block. These are the first block's offset, a block's size and its fields.
    blocks_at: int = 0
    block_size: int = 0
    block_fields: Fields = field(default_factory=dict)


def _fields(text: str) -> Fields:
    """Parses words of the form name@offset:format, whose format is in `struct`'s letters."""
    words = (word.replace("@", ":").split(":") for word in text.split())
    return {name: (int(offset), struct.Struct(f"<{form}")) for name, offset, form in words}


V1_0 = _fields("""
    edge@16:H hotspot@18:H memory@20:H gfx@28:H umc@30:H average_power@34:H energy@36:I
    gfxclk@54:H socclk@56:H uclk@58:H vclk@60:H dclk@62:H pcie_speed@75:B
""")
V1_1 = _fields("""
    edge@4:H hotspot@6:H memory@8:H gfx@16:H umc@18:H average_power@22:H energy@24:Q gfxclk@54:H
    socclk@56:H uclk@58:H vclk@60:H dclk@62:H pcie_speed@76:H hbm@88:4H
""")
V1_4 = _fields("""
    hotspot@4:H memory@6:H power@10:H gfx@12:H umc@14:H energy@24:Q pcie_speed@50:H
    pcie_total@64:Q pcie_now@72:Q recoveries@80:Q replays@88:Q rollovers@96:Q xgmi_read@104:8Q
    xgmi_written@168:8Q gfxclk@240:8H socclk@256:4H vclk@264:4H dclk@272:4H uclk@280:H
""")
V1_5 = _fields("""
    hotspot@4:H memory@6:H power@10:H gfx@12:H umc@14:H energy@88:Q pcie_speed@114:H
    pcie_total@128:Q pcie_now@136:Q recoveries@144:Q replays@152:Q rollovers@160:Q naks_sent@168:I
    naks_received@172:I xgmi_read@176:8Q xgmi_written@240:8Q gfxclk@312:8H socclk@328:4H
    vclk@336:4H dclk@344:4H uclk@352:H
""")
V1_6 = _fields("""
    hotspot@4:H memory@6:H power@10:H gfx@12:H umc@14:H energy@16:Q ticks@32:I prochot@36:I
    ppt@40:I socket_hot@44:I vr_hot@48:I hbm_hot@52:I pcie_speed@62:H pcie_total@80:Q
    pcie_now@88:Q recoveries@96:Q replays@104:Q rollovers@112:Q naks_sent@120:I
    naks_received@124:I xgmi_read@128:8Q xgmi_written@192:8Q gfxclk@264:8H socclk@280:4H
    vclk@288:4H dclk@296:4H uclk@304:H
""")
V1_7 = _fields("""
    hotspot@4:H memory@6:H power@10:H gfx@12:H umc@14:H bandwidth@16:Q energy@24:Q ticks@40:I
    prochot@44:I ppt@48:I socket_hot@52:I vr_hot@56:I hbm_hot@60:I pcie_speed@70:H pcie_total@88:Q
    pcie_now@96:Q recoveries@104:Q replays@112:Q rollovers@120:Q naks_sent@128:I
    naks_received@132:I xgmi_read@136:8Q xgmi_written@200:8Q gfxclk@296:8H socclk@312:4H
    vclk@320:4H dclk@328:4H uclk@336:H
""")
V2_0 = _fields("""
    apu_gfx@16:H apu_soc@18:H gfx@40:H apu_power@44:H apu_gfx_power@50:H gfxclk@80:H socclk@82:H
    uclk@84:H
""")
V2_1 = _fields("""
    apu_gfx@4:H apu_soc@6:H gfx@28:H apu_power@40:H apu_gfx_power@46:H gfxclk@76:H socclk@78:H
    uclk@80:H
""")
V3_0 = _fields("""
    apu_gfx@4:H apu_soc@6:H gfx@42:H apu_power@112:I apu_gfx_power@124:I gfxclk@174:H socclk@176:H
    uclk@186:H
""")
BLOCK_1_6 = _fields("gfx_busy@0:8I jpeg_busy@32:32H vcn_busy@96:4H")
BLOCK_1_8 = _fields("gfx_busy@0:8I jpeg_busy@32:40H vcn_busy@112:4H")

LAYOUTS = {
    (1, 0): TableLayout(80, V1_0),
    (1, 1): TableLayout(96, V1_1),
    (1, 2): TableLayout(104, V1_1),
    (1, 3): TableLayout(120, V1_1),
    (1, 4): TableLayout(288, V1_4),
    (1, 5): TableLayout(360, V1_5),
    (1, 6): TableLayout(1664, V1_6, 312, 168, BLOCK_1_6),
    (1, 7): TableLayout(2208, V1_7, 344, 232, BLOCK_1_6),
    (1, 8): TableLayout(3872, V1_7, 344, 440, BLOCK_1_8),
    (2, 0): TableLayout(120, V2_0),
    (2, 1): TableLayout(120, V2_1),
    (2, 2): TableLayout(128, V2_1),
    (2, 3): TableLayout(152, V2_1),
    (2, 4): TableLayout(168, V2_1),
    (3, 0): TableLayout(264, V3_0),
}
# Revision 1.9 has no fixed layout. Each field comes after a tag, which has one of these numbers.
TAGGED = (1, 9)
TAGS = {
    0: "hotspot",
    1: "memory",
    3: "power",
    4: "gfx",
    5: "umc",
    6: "bandwidth",
    7: "energy",
    9: "ticks",
    10: "prochot",
    11: "ppt",
    12: "socket_hot",
    13: "vr_hot",
    14: "hbm_hot",
    17: "pcie_speed",
    22: "pcie_total",
    23: "pcie_now",
    24: "recoveries",
    25: "replays",
    26: "rollovers",
    27: "naks_sent",
    28: "naks_received",
    29: "xgmi_read",
    30: "xgmi_written",
    33: "gfxclk",
    34: "socclk",
    35: "vclk",
    36: "dclk",
    37: "uclk",
    40: "gfx_busy",
    41: "jpeg_busy",
    42: "vcn_busy",
}

"""Past a limit there is a quick refusal that names it, within little memory."""

import gzip
import json
import struct
import sys
import tarfile
import zlib

import pytest
from support.archives import png, write_tar
from support.files import fill, python

CAPPED = """
import json, pathlib, resource, sys, prebake
from prebake import encoders
build = prebake.build
build(sys.argv[1] + "/warm-up", sys.argv[1] + "/out", encoders=encoders.Pixels())
used = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmData")) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + (200 << 20),) * 2)
found = {}
for case in pathlib.Path(sys.argv[1]).glob("case-*"):
    try:
        report = build(case, sys.argv[1] + "/out", encoders=encoders.Pixels(), max_rejected=1)
        found[case.name[5:]] = str(report.rejected)
    except prebake.PrebakeError as error:
        found[case.name[5:]] = str(error)
print(json.dumps(found))
"""


def hollow(path, size, start=b""):
    with open(path, "wb") as file:
        file.write(start)
        file.truncate(size)


def header(name, size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    return info.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory limit")
def test_each_limit_under_a_memory_cap(tmp_path):
    fill(tmp_path / "warm-up", 40)
    words = {
        "pixels": "more than 250,000,000 pixels",
        "file": "larger than 1,024 MiB",
        "sidecar": "larger than 1,048,576 bytes",
        "cell": "more than 1,048,576 characters",
        "nesting": "more than 100 levels",
        "member.tar": "limit of 1,024 MiB",
        "header.tar": "header claims",
        "packed.tar": "more than 1,048,576 bytes",
        "json.tar": "more than 100 levels",
    }
    cases = {name: tmp_path / f"case-{name}" for name in words}
    for name in words:
        if not name.endswith(".tar"):
            fill(cases[name], 2)
    front = b"IHDR" + struct.pack(">2I", 50_000, 50_000) + png(0)[24:29]
    (cases["pixels"] / "000.png").write_bytes(png(0)[:12] + front + struct.pack(">I", zlib.crc32(front)) + png(0)[33:])
    hollow(cases["file"] / "000.png", 3 << 30)
    hollow(cases["sidecar"] / "000.txt", 3 << 30)
    (cases["cell"] / "metadata.csv").write_text("file_name,text\n000.png," + "x" * (2 << 20))
    (cases["nesting"] / "metadata.jsonl").write_text('{"file_name": "000.png", "x": ' + "[" * 1_000_000)
    hollow(cases["member.tar"], (3 << 30) + 2048, header("a.png", 3 << 30))
    hollow(cases["header.tar"], (3 << 30) + 2048, header("x", 3 << 30, tarfile.XHDTYPE))
    write_tar(cases["packed.tar"], {"a.png": png(0), "a.txt.gz": gzip.compress(b"x" * (300 << 20))})
    write_tar(cases["json.tar"], {"a.png": png(0), "a.json": "[" * 101 + "]" * 101})
    found = json.loads(python(CAPPED, tmp_path))
    assert {name: found[name] for name in words if words[name] not in found[name]} == {}

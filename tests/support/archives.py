"""Data sets in containers."""

import io
import json
import tarfile
from types import SimpleNamespace

import pyarrow as pa
from PIL import Image
from pyarrow import parquet

from support.files import file_bytes, noise


def png(seed, size=(16, 16)):
    return file_bytes(Image.fromarray(noise(seed, size)), "PNG")


def write_tar(path, members):
    """`members` are pairs of a name and bytes, text, a dict for JSON, or a TarInfo."""
    with tarfile.open(path, "w:gz" if path.suffix.endswith("gz") else "w") as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            if isinstance(content, tarfile.TarInfo):
                content.name = name
                archive.addfile(content)
                continue
            content = json.dumps(content) if isinstance(content, dict) else content
            content = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def write_parquet(path, columns, metadata=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table(columns, metadata=metadata), path, **{"row_group_size": 3} | options)
    return path


def scanned(source):
    """What a source finds, without building it."""
    from prebake.sources.base import Scan, all_items
    from prebake.sources.detect import as_source

    items = all_items(as_source(source), scan := Scan())
    return SimpleNamespace(
        items=items,
        by_id={item.id: item for item in items},
        captions={item.id: list(item.captions) for item in items},
        rejected=[problem[:2] for problem in scan.rejected],
        warnings=[problem[:2] for problem in scan.warnings],
        notes=scan.notes,
        classes=scan.classes,
    )

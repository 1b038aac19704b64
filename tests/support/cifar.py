"""Small files in CIFAR's published layouts."""

import pickle
import struct
import tarfile

import numpy as np

FOLDERS = {
    (10, "binary"): "cifar-10-batches-bin",
    (10, "python"): "cifar-10-batches-py",
    (100, "binary"): "cifar-100-binary",
    (100, "python"): "cifar-100-python",
}


def python2(value):
    """Pickled as the published files are: protocol 2, byte strings, and numpy's old module names."""
    if isinstance(value, str | bytes):
        value = value.encode() if isinstance(value, str) else value
        return b"T" + struct.pack("<i", len(value)) + value
    if isinstance(value, int):
        return b"J" + struct.pack("<i", value)
    if isinstance(value, list):
        return b"](" + b"".join(map(python2, value)) + b"e"
    if isinstance(value, dict):
        return b"\x80\x02}(" + b"".join(python2(key) + python2(each) for key, each in value.items()) + b"u."
    dtype = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNN" + python2(-1) * 2 + b"K\x00tb"
    state = b"(K\x01" + b"".join(map(python2, value.shape)) + b"\x86" + dtype + b"\x89" + python2(value.tobytes())
    return b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R" + state + b"tb"


def write(root, classes=10, layout="binary", packed=False, protocol=None):
    """Returns 48 pictures and their labels, of which the last 8 are the test split."""
    random = np.random.default_rng(0)
    pictures, labels = random.integers(0, 256, (48, 3072), np.uint8), random.integers(0, classes, 48)
    folder = root / FOLDERS[classes, layout]
    folder.mkdir(parents=True)
    dump = python2 if protocol is None else lambda value: pickle.dumps(value, protocol)
    names = [f"class{number:02}" for number in range(classes)]
    if classes == 10:
        files = {f"data_batch_{at + 1}": slice(8 * at, 8 * at + 8) for at in range(5)} | {"test_batch": slice(40, 48)}
        columns, meta = {"labels": labels}, ("batches.meta.txt", "batches.meta", "label_names")
    else:
        files = {"train": slice(40), "test": slice(40, 48)}
        columns = {"coarse_labels": labels // 5, "fine_labels": labels}
        meta = "fine_label_names.txt", "meta", "fine_label_names"
    for name, rows in files.items():
        if layout == "binary":
            records = np.column_stack([*columns.values(), pictures])[rows].astype(np.uint8)
            (folder / f"{name}.bin").write_bytes(records.tobytes())
        else:
            table = {key: each[rows].tolist() for key, each in columns.items()}
            (folder / name).write_bytes(dump(table | {"data": pictures[rows]}))
    if layout == "binary":
        (folder / meta[0]).write_text("\n".join(names) + "\n\n")
    else:
        (folder / meta[1]).write_bytes(dump({meta[2]: names}))
    if packed:
        with tarfile.open(root / f"cifar-{classes}-{layout}.tar.gz", "w:gz") as archive:
            archive.add(folder, folder.name)
        for path in folder.iterdir():
            path.unlink()
        folder.rmdir()
    return pictures.reshape(-1, 3, 32, 32), labels

"""Reads and writes checkpoints from docs/formats.md alone, with none of Tessera's code."""

import json
import re
import struct
from pathlib import Path

import numpy as np
import xxhash
import zstandard

KINDS = ("weight", "first_moment", "second_moment")
RECORD = struct.Struct("<11qQ")
FOOTER_MAGIC = 0x184D2A54
FP16 = 2


def zeroed(text):
    return re.sub(rb'(\n  "checksum": ")[0-9a-f]{16}', rb"\g<1>" + b"0" * 16, text, count=1)


def version_of(manifest):
    if "compression" in manifest:
        return 3
    return 2 if "adapter" in manifest or any("slots" in t for t in manifest["tensors"]) else 1


def kinds_of(tensor):
    """By slot. The mask follows those of the optimizer, however many it has."""
    slots = enumerate(tensor.get("slots", KINDS))
    return ["mask" if name == "mask" else KINDS[index] for index, name in slots]


def read_manifest(folder):
    text = (Path(folder) / "manifest.json").read_bytes()
    manifest = json.loads(text)
    assert (manifest["format"], manifest["version"]) == ("tessera-checkpoint", version_of(manifest))
    assert xxhash.xxh3_64_hexdigest(zeroed(text)) == manifest["checksum"]
    return manifest


def read_records(data, entry):
    footer = data[len(data) - entry["frames"] * RECORD.size :]
    assert len(data) == entry["bytes"]
    assert struct.unpack_from("<II", data, len(data) - len(footer) - 8) == (
        FOOTER_MAGIC,
        len(footer),
    )
    assert xxhash.xxh3_64_hexdigest(footer) == entry["footer_checksum"]
    return list(RECORD.iter_unpack(footer))


def decode(frame, count, dtype):
    planes = np.frombuffer(zstandard.decompress(frame), np.uint8).reshape(-1, count)
    if dtype == FP16:
        return planes.T.copy().view("<f2").ravel()
    values = np.zeros((count, 4), np.uint8)
    values[:, 4 - len(planes) :] = planes.T
    return values.view("<f4").ravel()


def read(folder):
    """{(tensor name, kind): fp32 array}"""
    manifest = read_manifest(folder)
    tensors = manifest["tensors"]
    state = {
        (tensor["name"], kind): np.full(tensor["shape"], np.nan, "<f4")
        for tensor in tensors
        for kind in kinds_of(tensor)
    }
    for entry in manifest["files"]:
        data = (Path(folder) / entry["name"]).read_bytes()
        for tensor, kind, dtype, *box, first, count, offset, size, checksum in read_records(
            data, entry
        ):
            frame = data[offset : offset + size]
            assert xxhash.xxh3_64_intdigest(frame) == checksum
            row, column, _, columns = box
            down, across = np.divmod(np.arange(first, first + count), columns)
            array = state[tensors[tensor]["name"], kinds_of(tensors[tensor])[kind]]
            array.reshape(len(array), -1)[row + down, column + across] = decode(frame, count, dtype)
    return state


def write_manifest(folder, manifest):
    text = json.dumps(manifest | {"checksum": "0" * 16}, indent=2).encode()
    sealed = text.replace(b"0" * 16, xxhash.xxh3_64_hexdigest(text).encode(), 1)
    (Path(folder) / "manifest.json").write_bytes(sealed)


def drop_data_version(folder):
    """Makes it a checkpoint of data version 1."""
    manifest = read_manifest(folder)
    for phase in manifest["phases"]:
        del phase["data_version"]
    write_manifest(folder, manifest)


def drop_key(folder, key):
    manifest = read_manifest(folder)
    del manifest[key]
    write_manifest(folder, manifest)


def write_file(path, frames, records):
    """Returns the file's entry for the manifest."""
    footer = b"".join(RECORD.pack(*record) for record in records)
    size = path.write_bytes(frames + struct.pack("<II", FOOTER_MAGIC, len(footer)) + footer)
    checksum = xxhash.xxh3_64_hexdigest(footer)
    return {"name": path.name, "bytes": size, "frames": len(records), "footer_checksum": checksum}


def write_shard(folder, index, frames):
    """`frames` holds (the first nine fields of a record, fp32 values)."""
    data, records = b"", []
    for fields, values in frames:
        frame = zstandard.compress(values.astype("<f4").view(np.uint8).reshape(-1, 4).T.tobytes())
        records.append((*fields, len(data), len(frame), xxhash.xxh3_64_intdigest(frame)))
        data += frame
    return write_file(Path(folder) / f"shard-{index:05}.zst", data, records)

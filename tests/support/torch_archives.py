"""Writes the formats of `torch.save` without torch. Arrays that are views of one base array share a storage."""

import io
import pickle
import pickletools
import zipfile
from collections import OrderedDict

import numpy as np

_STORAGE_TYPES = {
    "float32": "Float",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "int64": "Long",
    "complex64": "ComplexFloat",
}


class GlobalReference:
    """Pickles as a reference to the global `qualified_name`, which need not exist."""

    def __init__(self, qualified_name):
        self.qualified_name = qualified_name

    def __call__(self):
        raise AssertionError("pickle requires a callable, and never calls it")


class Call:
    """Pickles as a call of the global `qualified_name`."""

    def __init__(self, qualified_name, *arguments):
        self.reduced = GlobalReference(qualified_name), arguments

    def __reduce__(self):
        return self.reduced


class Storage:
    def __init__(self, array):
        self.array = array


def make_tensor_call(array, **changes):
    """Returns the pickled form of `array`. `changes` override its offset, shape or strides."""
    base = array if array.base is None else array.base
    fields = {
        "offset": (array.ctypes.data - base.ctypes.data) // array.itemsize,
        "shape": array.shape,
        "strides": tuple(stride // array.itemsize for stride in array.strides),
    }
    return Call("torch._utils._rebuild_tensor_v2", Storage(base), *(fields | changes).values(), False, OrderedDict())


class Pickler(pickle._Pickler):
    def __init__(self, stream, protocol, legacy):
        super().__init__(stream, protocol)
        self.legacy = legacy
        self.storages = {}

    def save(self, value, save_persistent_id=True):
        if isinstance(value, GlobalReference):
            self.write(pickle.GLOBAL + "{}\n{}\n".format(*value.qualified_name.rsplit(".", 1)).encode())
        else:
            super().save(make_tensor_call(value) if isinstance(value, np.ndarray) else value, save_persistent_id)

    def persistent_id(self, value):
        if not isinstance(value, Storage):
            return None
        array = value.array
        key, _ = self.storages.setdefault(id(array), (str(len(self.storages)), array))
        storage_type = GlobalReference(f"torch.{_STORAGE_TYPES[array.dtype.name]}Storage")
        persistent_id = ("storage", storage_type, key, "cpu", array.size)
        return (*persistent_id, None) if self.legacy else persistent_id


def make_archive(state, *, legacy=False, protocol=2, compression=zipfile.ZIP_STORED, byteorder="little"):
    """Returns the bytes that `torch.save(state, file)` would write."""
    state_pickle = io.BytesIO()
    out = io.BytesIO()
    pickler = Pickler(state_pickle, protocol, legacy)
    pickler.dump(state)
    storages = dict(pickler.storages.values())
    if legacy:
        for value in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": byteorder == "little"}):
            pickle.dump(value, out, protocol)
        out.write(state_pickle.getvalue() + pickle.dumps(list(storages), protocol))
        for array in storages.values():
            out.write(array.size.to_bytes(8, "little") + array.tobytes("A"))
        return out.getvalue()
    members = {f"data/{key}": array.tobytes("A") for key, array in storages.items()}
    return make_zip_archive({"data.pkl": state_pickle.getvalue(), "byteorder": byteorder, **members}, compression)


def make_zip_archive(members, compression=zipfile.ZIP_STORED):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as file:
        for name, data in members.items():
            file.writestr(zipfile.ZipInfo(f"archive/{name}"), data, compression)
    return out.getvalue()


def split_legacy_archive(data):
    """Splits a legacy archive into its five pickles and the storage data."""
    stream = io.BytesIO(data)
    ends = [0]
    for _ in range(5):
        _, _, stop_offset = list(pickletools.genops(stream))[-1]
        ends.append(stop_offset + 1)
    return [data[start:stop] for start, stop in zip(ends, [*ends[1:], None], strict=True)]

"""Small RWKV-7 checkpoints and vocabularies for tests to write, and a NumPy model to hold them against."""

import pickle
import zipfile

import numpy as np

# Ids 1 to 256 are the single bytes, and these follow.
WORDS = [b"abcd", b"\n\n", b"User", b"\xeb\x85", b"it's \\ ok", b" <think", b"></think"]


def write_vocabulary(folder):
    lines = []
    for index, token in enumerate([*(bytes([byte]) for byte in range(256)), *WORDS], 1):
        literal = token.decode() if token.isascii() else token
        lines.append(f"{index} {literal!r} {len(token)}\n")
    path = folder / "rwkv_vocab_v20230424.txt"
    path.write_text("".join(lines), "utf-8")
    return path


def pickled(value):
    """The opcodes that push a plain value."""
    return pickle.dumps(value, 2)[2:-1]


def pickled_tensor(key, array, offset=0, strides=None):
    kind = {"float32": "Float", "float16": "Half", "bfloat16": "BFloat16"}[array.dtype.name]
    storage = b"(" + pickled("storage") + f"ctorch\n{kind}Storage\n".encode()
    storage += pickled(key) + pickled("cuda:0") + pickled(array.size) + b"tQ"
    strides = strides or tuple(stride // array.itemsize for stride in np.empty_like(array, order="C").strides)
    arguments = storage + pickled(offset) + pickled(array.shape) + pickled(strides) + pickled(False)
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + arguments + b"ccollections\nOrderedDict\n)RtR"


def write_pth(path, tensors, values=None, entries=None):
    """As `torch.save` does. `values` replaces the pickles of some tensors, and `entries` parts of the archive."""
    values = {name: pickled_tensor(name, array) for name, array in tensors.items()} | (values or {})
    items = b"".join(pickled(name) + value for name, value in values.items())
    content = {f"data/{name}": array.tobytes() for name, array in tensors.items()}
    content = {
        "data.pkl": b"\x80\x02}(" + items + b"u.",
        "byteorder": b"little",
        **content,
        **(entries or {}),
    }
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in content.items():
            archive.writestr(f"anything/{name}", data)
    return path

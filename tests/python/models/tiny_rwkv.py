"""Small RWKV-7 checkpoints and vocabularies for tests to write, and a NumPy model to hold them against."""

import json
import pickle
import zipfile

import numpy as np
from safetensors.numpy import save_file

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
    """As `torch.save` does. `values` replaces the pickles of some tensors, and `entries` whole files."""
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


def random_tensors(layers=2, width=128, inner=200, vocabulary=272):
    """By BlinkDL's names. The ranks differ, and one is no multiple of 8."""
    rng = np.random.default_rng(0)
    tensors = {"emb.weight": rng.normal(0, 1, (vocabulary, width))}

    def matrix(name, rows, columns, inputs):
        tensors[name] = rng.normal(0, inputs**-0.5, (rows, columns))

    def norm(name):
        tensors[f"{name}.weight"] = rng.uniform(0.5, 1.5, width)
        tensors[f"{name}.bias"] = rng.normal(0, 0.1, width)

    norm("blocks.0.ln0")
    for layer in range(layers):
        block = f"blocks.{layer}"
        for name in ("ln1", "ln2", "att.ln_x"):
            norm(f"{block}.{name}")
        for name in (*(f"att.x_{mix}" for mix in "rwkvag"), "att.k_k", "att.k_a", "ffn.x_k"):
            tensors[f"{block}.{name}"] = rng.uniform(0, 1, (1, 1, width))
        for branch, rank in {"w": 16, "a": 24, "v": 12, "g": 32}.items():
            matrix(f"{block}.att.{branch}1", width, rank, width)
            matrix(f"{block}.att.{branch}2", rank, width, rank)
        for name, mean in {"w0": -2, "a0": 0, "v0": 0}.items():
            tensors[f"{block}.att.{name}"] = rng.normal(mean, 1, (1, 1, width))
        matrix(f"{block}.att.r_k", width // 64, 64, 64)
        for name in ("receptance", "key", "value", "output"):
            matrix(f"{block}.att.{name}.weight", width, width, width)
        matrix(f"{block}.ffn.key.weight", inner, width, width)
        matrix(f"{block}.ffn.value.weight", width, inner, inner)
    norm("ln_out")
    matrix("head.weight", vocabulary, width, width)
    return {name: values.astype(np.float32) for name, values in tensors.items()}


def reciting_tensors(tokens, last=0):
    """Follows each of the tokens with the next, the last with `last`, and any other with the first."""
    tensors = random_tensors(layers=1)
    for name, values in tensors.items():
        values[:] = name.endswith(("ln0.weight", "ln_out.weight"))
    assert len(set(tokens)) == len(tokens)
    tensors["emb.weight"][:, 0] = 1
    tensors["emb.weight"][tokens] = np.eye(128)[1 : len(tokens) + 1]
    tensors["head.weight"][[*tokens, last], range(len(tokens) + 1)] = 1
    return tensors


def write_reciting_model(folder, tokens, last=0):
    write_vocabulary(folder)
    return write_pth(folder / "reciter.pth", reciting_tensors(tokens, last))


def write_fla(folder, tensors, joined_mixes=False, **config):
    """The folder that flash-linear-attention's converter makes."""
    renamed = {}
    for name, values in tensors.items():
        if name.startswith("blocks.0.att.v") and name[-1] in "012":
            continue
        if name[-3:-1] in (".w", ".a", ".v", ".g"):
            part = {"0": "2.bias", "1": "0.weight", "2": "2.weight"}[name[-1]]
            name, values = f"{name[:-1]}_lora.lora.{part}", values.squeeze().T
        for ours, theirs in {
            "emb.": "model.embeddings.",
            "head.": "lm_head.",
            "ln_out": "model.norm",
            "blocks": "model.layers",
            "ln0": "pre_norm",
            "ln1": "attn_norm",
            "ln2": "ffn_norm",
            "ln_x": "g_norm",
            **{f"att.{long}.": f"att.{long[0]}_proj." for long in ("receptance", "key", "value", "output")},
            "att.": "attn.",
        }.items():
            name = name.replace(ours, theirs)
        renamed[name] = np.ascontiguousarray(values)
    for name in [name for name in renamed if name.endswith("x_r") and joined_mixes]:
        renamed[f"{name[:-1]}x"] = np.stack([renamed.pop(name[:-1] + mix).ravel() for mix in "rwkvag"])
    folder.mkdir()
    save_file(renamed, folder / "model.safetensors")
    config = {"model_type": "rwkv7", "hidden_size": 128, "num_heads": 32, "eos_token_id": 2, **config}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def reference(tensors, tokens, wkv=None):
    """The logits and the final att_shift, ffn_shift and wkv, a token at a time in float64."""
    weights = {name: np.float64(w[0, 0] if w.ndim == 3 else w) for name, w in tensors.items()}
    layers, width = sum(name.endswith("r_k") for name in weights), weights["emb.weight"].shape[1]
    att_shift, ffn_shift = np.zeros((2, layers, width))
    wkv = np.zeros((layers, width // 64, 64, 64)) if wkv is None else np.float64(wkv).copy()

    def norm(x, name, epsilon=1e-5):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
        return x.ravel() * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    logits = []
    for token in tokens:
        x = norm(weights["emb.weight"][token], "blocks.0.ln0")
        for layer in range(layers):
            block = f"blocks.{layer}."
            p = {name.removeprefix(block).removeprefix("att."): w for name, w in weights.items()}
            u = norm(x, block + "ln1")
            mixed = {mix: u + (att_shift[layer] - u) * p[f"x_{mix}"] for mix in "rwkvag"}
            att_shift[layer] = u
            r, k, v = (p[f"{name}.weight"] @ mixed[name[0]] for name in ("receptance", "key", "value"))
            w = np.exp(-np.exp(-0.5) * sigmoid(p["w0"] + np.tanh(mixed["w"] @ p["w1"]) @ p["w2"]))
            a = sigmoid(p["a0"] + mixed["a"] @ p["a1"] @ p["a2"])
            if layer == 0:
                first_value = v
            else:
                v = v + (first_value - v) * sigmoid(p["v0"] + mixed["v"] @ p["v1"] @ p["v2"])
            r, w, a, v, n, k = (
                row.reshape(-1, 1, 64) for row in (r, w, a, v, k * p["k_k"], k * (1 + (a - 1) * p["k_a"]))
            )
            n = n / np.linalg.norm(n, axis=-1, keepdims=True)
            removed = (wkv[layer] * n).sum(-1, keepdims=True) * n * a
            wkv[layer] = wkv[layer] * w - removed + v.swapaxes(1, 2) * k
            heads = norm((wkv[layer] * r).sum(-1), block + "att.ln_x", 64e-5)
            heads += ((r * k * p["r_k"][:, None]).sum(-1, keepdims=True) * v).ravel()
            x = x + p["output.weight"] @ (heads * (sigmoid(mixed["g"] @ p["g1"]) @ p["g2"]))
            u = norm(x, block + "ln2")
            hidden = p["ffn.key.weight"] @ (u + (ffn_shift[layer] - u) * p["ffn.x_k"])
            ffn_shift[layer] = u
            x = x + p["ffn.value.weight"] @ np.maximum(hidden, 0) ** 2
        logits.append(weights["head.weight"] @ norm(x, "ln_out"))
    return np.array(logits), att_shift, ffn_shift, wkv

"""Random layers, and plain NumPy writers of each packing that share nothing with the readers."""

import json
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import save_file

import halfbyte


@dataclass
class Layer:
    bits: int
    group_size: int
    codes: np.ndarray  # [N, K]
    zeros: np.ndarray  # [N, G]
    scales: np.ndarray  # [N, G]
    groups: np.ndarray  # [K]

    def weight(self):
        steps = (self.codes - self.zeros[:, self.groups]).astype(np.float32)
        return steps * self.scales.astype(np.float32)[:, self.groups]


def random_layer(
    outputs=32,
    inputs=128,
    bits=4,
    group_size=32,
    *,
    symmetric=False,
    shuffled=False,
    dtype=np.float16,
    seed=0,
):
    """Its zeros are never 0, which GPTQ v1 cannot always store."""
    rng = np.random.default_rng(seed)
    groups = np.arange(inputs) // (inputs if group_size == -1 else group_size)
    shape = (outputs, groups[-1] + 1)
    return Layer(
        bits,
        group_size,
        rng.integers(0, 2**bits, (outputs, inputs)),
        np.full(shape, 2 ** (bits - 1)) if symmetric else rng.integers(1, 2**bits, shape),
        (rng.uniform(0.5, 1, shape) * rng.choice([-1, 1], shape) / 2**bits).astype(dtype),
        rng.permutation(groups) if shuffled else groups,
    )


def pack_rows(fields, bits, word=np.int32):
    """A bit stream along each row."""
    stream = (fields.astype(np.uint8)[:, :, None] >> np.arange(bits, dtype=np.uint8) & 1).reshape(
        len(fields), -1
    )
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % (8 * np.dtype(word).itemsize))])
    return np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view(word)


def transposed(matrix):
    return np.ascontiguousarray(matrix.T)


def padded(table, group_size):
    """[N, G] with the padding of AWQ's gemv packings."""
    multiple = {32: 32, 64: 16}.get(group_size, 8)
    return np.pad(table, [(0, 0), (0, -table.shape[1] % multiple)])


def awq(layer, version="gemm"):
    if version == "gemm":
        order = (np.arange(0, len(layer.codes), 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
        tensors = {
            "qweight": pack_rows(layer.codes[order].T, 4),
            "qzeros": pack_rows(layer.zeros[order].T, 4),
            "scales": transposed(layer.scales),
        }
    elif version == "gemv":
        tensors = {
            "qweight": pack_rows(layer.codes, 4),
            "qzeros": pack_rows(padded(layer.zeros, layer.group_size), 4),
            "scales": padded(layer.scales, layer.group_size),
        }
    else:
        outputs, inputs = layer.codes.shape
        tiles = layer.codes.reshape(outputs // 4, 4, inputs // 64, 2, 4, 8).transpose(0, 2, 1, 3, 5, 4)
        offsets = (-layer.scales.astype(np.float32) * layer.zeros).astype(layer.scales.dtype)
        tensors = {
            "qweight": pack_rows(tiles.reshape(outputs // 4, -1), 4, np.int16),
            "qzeros": transposed(padded(offsets, layer.group_size)),
            "scales": transposed(padded(layer.scales, layer.group_size)),
        }
    return tensors, {"quant_method": "awq", "bits": 4, "group_size": layer.group_size, "version": version}


def gptq(layer, version="gptq", word=np.int32):
    tensors = {
        "qweight": transposed(pack_rows(layer.codes, layer.bits, word)),
        "qzeros": pack_rows(layer.zeros.T - (version == "gptq"), layer.bits, word),
        "scales": transposed(layer.scales),
        "g_idx": layer.groups.astype(np.int32),
    }
    return tensors, {
        "quant_method": "gptq",
        "bits": layer.bits,
        "group_size": layer.group_size,
        "checkpoint_format": version,
    }


def compressed_group(layer, targets=("Linear",)):
    weights = {
        "num_bits": layer.bits,
        "type": "int",
        "symmetric": bool((layer.zeros == 2 ** (layer.bits - 1)).all()),
        "strategy": "channel" if layer.group_size == -1 else "group",
        "group_size": layer.group_size,
        "actorder": "group" if (np.diff(layer.groups) < 0).any() else None,
    }
    return {"targets": list(targets), "weights": weights}


def compressed(layer, pack=pack_rows):
    group = compressed_group(layer)
    tensors = {
        "weight_packed": pack(layer.codes, layer.bits),
        "weight_scale": layer.scales,
        "weight_shape": np.array(layer.codes.shape),
    }
    if not group["weights"]["symmetric"]:
        tensors["weight_zero_point"] = transposed(pack(layer.zeros.T, layer.bits))
    if group["weights"]["actorder"]:
        tensors["weight_g_idx"] = layer.groups.astype(np.int32)
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "version": "0.18.0"}
    return tensors, {**config, "config_groups": {"group_0": group}}


def assert_reads(tensors, config, weight, **options):
    layer = halfbyte.Linear.from_checkpoint(tensors, config, **options)
    np.testing.assert_array_equal(layer.dequantize(), weight, strict=True)


def flatten(modules):
    return {
        f"{module}.{name}": array for module, tensors in modules.items() for name, array in tensors.items()
    }


def write_folder(folder, modules, config=None, stem="model"):
    """`modules` maps each module's name to its tensors."""
    (folder / "config.json").write_text(
        json.dumps({"quantization_config": config} if config else {}, indent=2)
    )
    save_file(flatten(modules), folder / f"{stem}.safetensors")
    return folder

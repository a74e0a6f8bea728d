"""Random SVDQuant layers, their float64 results, and NumPy writers of Nunchaku's packings."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

from halfbyte import SvdqLinear
from halfbyte._formats.tensors import open_file, read_metadata

BF16 = ml_dtypes.bfloat16
SHIFT = 11 / 64
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
GROUP_SIZES = {"int4": 64, "nvfp4": 16}
SVDQUANT = {"method": "svdquant"}


@dataclass
class Plain:
    kind: str
    codes: np.ndarray  # [N, K]: signed integers, or E2M1 nibbles
    scales: np.ndarray  # [N, G]
    smooth: np.ndarray  # [K]
    bias: np.ndarray  # [N]
    down: np.ndarray  # [R, K]
    up: np.ndarray  # [N, R]
    shifted: bool

    def sizes(self):
        outputs, inputs = self.codes.shape
        return {"out_features": outputs, "in_features": inputs, "shifted": self.shifted}

    def residual(self):
        inputs = self.codes.shape[1]
        values = E2M1[self.codes] if self.kind == "nvfp4" else self.codes
        scales = wide(self.scales)[:, np.arange(inputs) // GROUP_SIZES.get(self.kind, inputs)]
        return values * scales / wide(self.smooth)

    def weight(self):
        return self.residual() + wide(self.up) @ wide(self.down)

    def dense_bias(self):
        return wide(self.bias) + SHIFT * self.shifted * self.residual().sum(axis=1)

    def layer(self, device="cpu", activations="auto", **options):
        sizes = self.sizes()
        return SvdqLinear.from_checkpoint(
            stored(self), **sizes, device=device, activations=activations, **options
        )

    def __call__(self, x):
        return wide(x) @ self.weight().T + self.dense_bias()


def wide(array):
    return np.asarray(array).astype(np.float64)


def gelu(z):
    return z / 2 * (1 + np.tanh(0.79788456 * (z + 0.044715 * z**3)))


def normal(*shape, dtype=BF16, scale=1.0, seed=1):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(dtype)


def random_plain(outputs=128, inputs=128, rank=16, kind="int4", *, shifted=False, dtype=BF16, seed=0):
    """It keeps the size of its inputs."""
    rng = np.random.default_rng(seed)
    low, high, spread = {"int4": (-8, 8, 4.6), "nvfp4": (0, 16, 2.9), "w8a8": (-128, 128, 74)}[kind]
    groups = -(-inputs // GROUP_SIZES.get(kind, inputs))
    scales = rng.uniform(0.5, 1.5, (outputs, groups)) / spread / inputs**0.5
    return Plain(
        kind,
        rng.integers(low, high, (outputs, inputs)),
        scales.astype(ml_dtypes.float8_e4m3fn if kind == "nvfp4" else dtype),
        (np.ones(inputs) if kind == "w8a8" else rng.uniform(0.5, 2, inputs)).astype(dtype),
        (rng.standard_normal(outputs) / 4).astype(dtype),
        (rng.standard_normal((rank, inputs)) / inputs**0.5).astype(dtype),
        (rng.standard_normal((outputs, rank)) / max(rank, 1) ** 0.5 / 2).astype(dtype),
        shifted,
    )


def usable_route(device, route):
    """What `route` means on the device. Skips the test if that lacks it."""
    automatic = random_plain().layer(device).activations
    if route == "fp8" and automatic == "int4":
        pytest.skip("FP8 needs Hopper")
    return automatic if route == "auto" else route


def padded(array, multiples, value):
    widths = [(0, -size % multiple) for size, multiple in zip(array.shape, multiples, strict=True)]
    return np.pad(array, widths, constant_values=array.dtype.type(value))


def shuffled(array, split, order, shape):
    return np.ascontiguousarray(array.reshape(split).transpose(order)).reshape(shape)


def nibbles(codes):
    fields = (codes & 15).astype(np.uint8)
    return fields[..., 0::2] | fields[..., 1::2] << 4


def vector(values):
    return shuffled(padded(values, [128], 1), (-1, 2, 4, 2), (0, 2, 1, 3), -1)


def stored(plain):
    """The layer's tensors under their old names."""
    codes = padded(plain.codes, [128, 64 if plain.kind == "w8a8" else 128], 0)
    n, k = codes.shape
    tile_order = (0, 4, 1, 3, 6, 2, 5, 7)
    if plain.kind == "w8a8":
        qweight = shuffled(codes.astype(np.int8), (n // 128, 8, 2, 8, k // 32, 2, 4, 4), tile_order, (n, k))
        return {"qweight": qweight, "wscales": vector(plain.scales[:, 0]), "bias": vector(plain.bias)}
    qweight = nibbles(shuffled(codes, (n // 128, 8, 2, 8, k // 64, 2, 4, 8), tile_order, (n, k)))
    if plain.kind == "int4":
        split, order = (n // 128, 8, 2, 4, 2, k // 64), (0, 5, 1, 3, 2, 4)
    else:
        split, order = (n // 128, 4, 4, 8, k // 64, 4), (0, 4, 3, 2, 1, 5)
    scales = padded(plain.scales, [128, 128 // GROUP_SIZES[plain.kind]], 1)
    tensors = {
        "qweight": qweight.view(np.int8),
        "wscales": shuffled(scales, split, order, (-1, n)),
        "bias": vector(plain.bias),
        "smooth": vector(plain.smooth),
        "smooth_orig": vector(plain.smooth),
    }
    if len(plain.down):
        down, up = padded(plain.down, [16, 128], 0), padded(plain.up, [128, 16], 0)
        r = len(down)
        tensors["lora_down"] = shuffled(
            down, (r // 16, 2, 8, k // 16, 2, 4, 2), (3, 0, 2, 5, 1, 4, 6), (k, r)
        )
        tensors["lora_up"] = shuffled(up, (n // 16, 2, 8, r // 16, 2, 4, 2), (0, 3, 2, 5, 1, 4, 6), (n, r))
    return tensors


def random_modulation(outputs, inputs, seed=0):
    """A W4A16 layer's tensors, and its weights in their stored order."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, 16, (outputs, inputs))
    scales = (rng.uniform(0.5, 1.5, (inputs // 64, outputs)) / 4.6 / inputs**0.5).astype(BF16)
    offsets = (wide(scales) * rng.uniform(-8, -7, scales.shape)).astype(BF16)
    tiles = shuffled(codes, (outputs // 4, 4, inputs // 64, 2, 4, 8), (0, 2, 1, 3, 5, 4), (outputs // 4, -1))
    tensors = {
        "qweight": nibbles(tiles).view(np.int32),
        "wscales": scales,
        "wzeros": offsets,
        "bias": rng.standard_normal(outputs).astype(BF16),
    }
    return tensors, codes * wide(scales).T.repeat(64, axis=1) + wide(offsets).T.repeat(64, axis=1)


class Golden:
    """A file of tensors that Nunchaku's converter packed, with inputs and expected results."""

    def __init__(self, fixtures, name):
        path = fixtures / "svdquant" / f"{name}.safetensors"
        self.tensors = {key: tensor.read() for key, tensor in open_file(path).items()}
        self.sizes = {key: int(value) for key, value in read_metadata(path).items() if value.isdigit()}

    def __getitem__(self, name):
        return self.tensors[name]

    def under(self, prefix):
        start = f"{prefix}."
        return {
            key.removeprefix(start): value for key, value in self.tensors.items() if key.startswith(start)
        }


def code_values(codes, width):
    """The codes one to a number, as the upstream files hold them."""
    raw = np.asarray(codes.codes)
    if codes.type == "int8":
        return raw.view(np.int8)
    fields = np.stack((raw & 15, raw >> 4), axis=-1).reshape(*raw.shape[:-1], -1)[..., :width]
    return (fields ^ 8).astype(np.int8) - 8 if codes.type == "int4" else fields


def rotated(z, query_weight, key_weight, rotary):
    """What `RotatedHeads` makes of z [..., tokens, N]."""
    heads = z.reshape(*z.shape[:-1], 3, -1, 128).copy()
    sines, cosines = (wide(rotary)[:, None, :, part] for part in (0, 1))
    for third, weight in enumerate((query_weight, key_weight)):
        v = heads[..., third, :, :]
        v *= wide(weight) / np.sqrt((v**2).mean(axis=-1, keepdims=True) + 1e-6)
        even, odd = v[..., 0::2].copy(), v[..., 1::2].copy()
        v[..., 0::2], v[..., 1::2] = even * cosines - odd * sines, even * sines + odd * cosines
    return heads.reshape(z.shape)


def random_heads(tokens):
    """The arrays of a `RotatedHeads`."""
    angles = normal(tokens, 64, dtype=np.float32, scale=3)
    norms = 1 + normal(2, 128, dtype=np.float32, scale=0.2)
    return *norms, np.stack((np.sin(angles), np.cos(angles)), axis=-1)


def assert_same_bytes(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert found[name].tobytes() == tensor.tobytes(), name

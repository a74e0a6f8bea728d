"""Damage to a mixture of experts in FP8, FP4 or stacks is refused in one line that names its place."""

import re
import tracemalloc

import numpy as np
import pytest
from test_damage import refusal
from tiny_models import random_ids, random_tensors, tiny_config, write_model

import halfbyte
from float_layers import E4M3, FORMATS, random_layer

pytestmark = pytest.mark.filterwarnings("ignore:.*stored dense")  # A refusal follows.

EXPERTS, HIDDEN, INNER = 3, 64, 128
MLP = "model.layers.0.mlp."
SINGLE = [
    "fp8 block",
    "fp8 e8m0",
    "compressed channel",
    "compressed nvfp4",
    "modelopt nvfp4",
    "compressed mxfp4",
]
KINDS = [*SINGLE, "dense stacks", "fp8 stacks", "gpt-oss"]


def expert_tensors(kind):
    if kind in SINGLE:
        shapes = {"gate": (INNER, HIDDEN), "up": (INNER, HIDDEN), "down": (HIDDEN, INNER)}
        return {
            f"{expert}.{part}_proj.{name}": values
            for expert in range(EXPERTS)
            for part, shape in shapes.items()
            for name, values in random_layer(kind, *shape, expert)[0].items()
        }
    tensors = {}
    for stem, shape in {"gate_up_proj": (2 * INNER, HIDDEN), "down_proj": (HIDDEN, INNER)}.items():
        parts, _, weight = random_layer(kind if kind == "gpt-oss" else "fp8 block", *shape)
        parts = {"weight": weight} if kind == "dense stacks" else parts
        parts |= {"bias": np.ones(shape[0], np.float32)} if kind == "gpt-oss" else {}
        for name, values in parts.items():
            tensors[f"{stem}_{name}".replace("_weight", "")] = np.stack([values] * EXPERTS)
    return tensors


class Folder:
    """A sound model of one block, and copies of it with changes."""

    def __init__(self, path, kind):
        self.path, oss = path, kind == "gpt-oss"
        config = tiny_config(
            model_type="qwen3", hidden_size=HIDDEN, num_hidden_layers=1, num_attention_heads=2
        )
        config |= {"model_type": "llama", "attention_bias": True} if oss else {}
        router = {"weight": np.eye(EXPERTS, HIDDEN, dtype=np.float32)}
        router |= {"bias": np.ones(EXPERTS, np.float32)} if oss else {}
        self.tensors = {name: values for name, values in random_tensors(config).items() if MLP not in name}
        self.tensors |= {f"{MLP}{'router' if oss else 'gate'}.{name}": each for name, each in router.items()}
        self.tensors |= {f"{MLP}experts.{name}": values for name, values in expert_tensors(kind).items()}
        self.tensors |= {"model.layers.0.self_attn.sinks": np.ones(2, np.float32)} if oss else {}
        self.config = config | {
            "model_type": "gpt_oss" if oss else "qwen3_moe",
            "intermediate_size" if oss else "moe_intermediate_size": INNER,
            "num_local_experts": EXPERTS,
            "num_experts_per_tok": 2,
            "tie_word_embeddings": False,
        }
        if settings := FORMATS.get("fp8 block" if kind == "fp8 stacks" else kind):
            self.config["quantization_config"] = settings | {"ignore": ["re:.*self_attn.*"]}

    def write(self, tensors=(), **config):
        changed = {
            name: values for name, values in (self.tensors | dict(tensors)).items() if values is not None
        }
        write_model(self.path, self.config | config, changed)
        return self.path / "model.safetensors"

    def refusal(self, tensors=(), **config):
        return refusal(self.write(tensors, **config))


@pytest.fixture(params=KINDS)
def folder(request, tmp_path):
    folder = Folder(tmp_path, request.param)
    assert np.isfinite(halfbyte.load(folder.write().parent, "cpu").logits(random_ids(5))).all()
    return folder


def damaged(name, values):
    yield None
    yield np.zeros((0, 2**40), values.dtype)
    yield np.stack([values, values])
    yield from (values.astype(np.float32).astype(dtype) for dtype in (np.int32, np.float64))
    for axis in np.flatnonzero(np.array(values.shape) > 1):
        yield np.delete(values, -1, axis)
    if values.dtype != np.uint8 or "scale" in name:
        for value in [255] if values.dtype == np.uint8 else [np.nan, np.inf]:
            changed = values.copy()
            changed.reshape(-1)[-1] = np.array(value, np.float32).astype(values.dtype)
            yield changed
    if values.dtype == E4M3 and "scale" not in name:
        yield from (values.astype(np.float16), values.view(np.uint8))


def test_a_damaged_tensor(folder):
    for name, sound in folder.tensors.items():
        if MLP not in name or re.search(r"experts\.[01]\.|\.gate_proj|input_", name):
            continue
        for values in damaged(name, sound):
            message = folder.refusal({name: values})
            assert re.search(r"gate|up|router" if "down" not in name else "down", message.partition(MLP)[2])
            assert "experts.2." not in name or "experts.2." in message


def test_a_tensor_too_many(folder):
    ones = np.ones(HIDDEN, np.float32)
    for name in (
        f"experts.{EXPERTS}.down_proj.weight",
        "experts.01.down_proj.weight",
        "experts.1.down_proj.pre_quant_scale",
        "experts.1.down_proj.bias",
        "experts.down_proj_zeros",
        "shared_expert.down_proj.weight",
        "gate.e_score_correction_bias",
    ):
        assert name.rpartition(".")[2] in folder.refusal({MLP + name: ones})


def test_a_missing_expert(folder):
    if single := {name: None for name in folder.tensors if "experts.1." in name}:
        assert f"no weights for '{MLP}experts.1." in folder.refusal(single)
    else:
        stacks = {name: values[1:] for name, values in folder.tensors.items() if "experts." in name}
        assert re.search(rf"expected .*{EXPERTS}.* found .*\[{EXPERTS - 1}, ", folder.refusal(stacks))


def test_a_config_that_contradicts_the_tensors(folder):
    inner = "moe_intermediate_size" if "moe_intermediate_size" in folder.config else "intermediate_size"
    for changes in (
        *({"num_local_experts": count} for count in (0, EXPERTS - 1, EXPERTS + 1, 1024, 2**31 - 1)),
        *({"num_experts_per_tok": count} for count in (0, EXPERTS + 1, 2**31 - 1)),
        *({key: size} for key in (inner, "hidden_size") for size in (32, 2**24, 2**31 - 1)),
        {"num_experts": EXPERTS + 1},
        {"num_local_experts": 1024, "num_hidden_layers": 40},
    ):
        tracemalloc.start()
        try:
            folder.refusal(**changes)
            assert tracemalloc.get_traced_memory()[1] < 2**23
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("folder", [kind for kind in KINDS if kind != "dense stacks"], indirect=True)
def test_the_config_of_another_format(folder):
    own = folder.config["quantization_config"]
    for name in ("compressed group", "compressed nvfp4", "modelopt nvfp4", "compressed mxfp4", "gpt-oss"):
        if not FORMATS[name].items() <= own.items():
            folder.refusal(quantization_config=FORMATS[name] | {"ignore": own["ignore"]})
    folder.refusal(quantization_config=None)

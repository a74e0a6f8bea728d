"""Mixtures of experts in Transformers models: loaded in each form that files have, and rounded."""

import copy
import json
import pickle
import re
import warnings

import numpy as np
import pytest

import float_layers
import halfbyte
import packers

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from safetensors.torch import load_file, save_file  # noqa: E402
from tiny_models import TOLERANCES  # noqa: E402
from twin_models import SIZES, dense_model, error, logits, token_ids, write_twins  # noqa: E402

from halfbyte.torch import Experts  # noqa: E402
from halfbyte.torch._module import host_copy  # noqa: E402
from halfbyte.transformers import load, quantize  # noqa: E402

EXACT = TOLERANCES["float32"]
IDS = token_ids(2, 9)
SMALL = {"num_hidden_layers": 1, "initializer_range": 0.05}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
CHANGES = {
    "deepseek_v3": ROUTED
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "head_dim": ...}
    | {"q_lora_rank": 32, "kv_lora_rank": 32, "num_key_value_heads": 4},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2}
    | {"moe_intermediate_size": 64, "hidden_size_per_layer_input": 0, "global_head_dim": 64},
    "nemotron_h": ROUTED
    | {"n_routed_experts": 3, "layers_block_type": ["moe"], "moe_shared_expert_intermediate_size": 64},
    "ergo": {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 4, "head_dim": ...}
    | ROUTED,
    "llama4_text": {"moe_layers": [0]},
}


def mixture(model_type, **changes):
    if model_type != "qwen3_vl_moe":
        return dense_model(model_type, **SMALL | CHANGES.get(model_type, {}) | changes)
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [12, 10, 10]}
    text = SIZES | SMALL | ROUTED | {"num_experts": 3, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
    config = transformers.Qwen3VLMoeConfig(
        text_config=text, vision_config=vision | {"deepstack_visual_indexes": [], "patch_size": 2}
    )
    torch.manual_seed(0)
    return transformers.Qwen3VLMoeForConditionalGeneration(config).eval()


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def packed(layout, weight, seed):
    """Random tensors for a layer of this shape and their config. `weight` gets the values that they mean."""
    if layout in float_layers.FORMATS:
        tensors, config, values = float_layers.random_layer(layout, *weight.shape, seed)
    else:
        layer = packers.random_layer(*weight.shape, shuffled=layout == "gptq", seed=seed)
        layer.scales /= 2
        (tensors, config), values = getattr(packers, layout)(layer), layer.weight()
    weight.copy_(torch.from_numpy(values))
    return {name: host_copy(name, array) for name, array in tensors.items()}, config


def layers_of(stack, number, parts):
    """Views of one expert's weights [outputs, inputs] and biases, for its first layers and its last."""
    weights, biases = [], []
    for name in ("gate_up_proj" if hasattr(stack, "gate_up_proj") else "up_proj", "down_proj"):
        weight, bias = getattr(stack, name).data[number], getattr(stack, f"{name}_bias", None)
        weights.append(weight.T if getattr(stack, "is_transposed", True) else weight)
        biases.append(None if bias is None else bias.data[number])
    for tensors in (weights, biases) if len(parts) == 3 else ():
        if (first := tensors[0]) is None:
            tensors.append(None)
        else:
            tensors[:1] = (
                first.chunk(2) if getattr(stack, "is_concatenated", True) else (first[::2], first[1::2])
            )
    return zip(parts, weights, biases, strict=True)


def write(folder, model, stored, config, replaced=r"\.experts\.|put_linear"):
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: tensor for name, tensor in tensors.items() if not re.search(replaced, name)} | stored
    save_file({name: t.contiguous().clone() for name, t in tensors.items()}, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    return folder


def one_by_one(model, layout, pattern, parts):
    stack, stored = experts_of(model), {}
    for number in range(len(stack.down_proj)):
        for part, weight, bias in layers_of(stack, number, parts.split()):
            tensors, config = packed(layout, weight, len(stored))
            tensors |= {} if bias is None else {"bias": bias}
            stored |= {f"{pattern.format(number, part)}.{name}": t for name, t in tensors.items()}
    return stored, config


def stacked(model, layout, names, transposed=False):
    stack, stored = experts_of(model), {}
    suffixes = {"weight": "", "weight_scale_inv": "_scale_inv"}
    for number in range(len(stack.down_proj)):
        for name, weight, bias in layers_of(stack, number, names):
            tensors, config = packed(layout, weight, 2 * number + names.index(name))
            for member, tensor in (tensors | ({} if bias is None else {"bias": bias})).items():
                key = name + suffixes.get(member, f"_{member}")
                stored.setdefault(key, []).append(tensor.T if transposed else tensor)
    return {name: torch.stack(tensors) for name, tensors in stored.items()}, config


def assert_same_file(found, expected):
    found, expected = (load_file(folder / "model.safetensors") for folder in (found, expected))
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(found[name].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)), name


def assert_same_experts(experts, dense, device):
    """With a given routing, which rounding to 16 bits cannot change."""
    generator, count = torch.Generator().manual_seed(0), len(dense.down_proj)
    x = torch.randn(2 * count, 128, generator=generator).half()
    weights, numbers = torch.rand(len(x), count, generator=generator).topk(2)
    routing = () if "Llama4" in type(dense).__name__ else (numbers, weights)
    found = experts.to(device, torch.float16)(*(tensor.to(device) for tensor in (x, *routing)))
    assert error(found.float().cpu(), dense(x.float(), *routing)) < TOLERANCES["float16"]


@pytest.fixture
def reports(caplog):
    """What Transformers logs while it loads."""
    transformers.logging.enable_propagation()
    yield caplog
    transformers.logging.disable_propagation()


@torch.no_grad()
def check(folder, dense, device, grouped, reports):
    model = load(folder, type(dense), activations="float")
    assert "LOAD REPORT" not in reports.text
    assert isinstance(experts_of(model), Experts)
    assert experts_of(model).grouped is grouped
    assert error(logits(model, IDS, use_cache=False), logits(dense, IDS, use_cache=False)) < EXACT
    model.save_pretrained(folder / "saved")
    assert_same_file(folder / "saved", folder)
    assert_same_experts(experts_of(model), experts_of(dense), device)


USUAL = "gate_proj up_proj down_proj"
MLP, VL_MLP = "model.layers.0.mlp.experts.", "model.language_model.layers.0.mlp.experts."
SPARSE = "model.layers.0.block_sparse_moe."


@pytest.mark.parametrize(
    ("model_type", "layout", "pattern", "parts", "grouped"),
    [
        ("qwen3_moe", "fp8 block", MLP + "{}.{}", USUAL, True),
        ("qwen3_moe", "compressed", MLP + "{}.{}", "gate_up_proj down_proj", True),
        ("mixtral", "modelopt nvfp4", SPARSE + "experts.{}.{}", "w1 w3 w2", True),
        ("deepseek_v3", "compressed mxfp4", MLP + "{}.{}", USUAL, True),
        ("qwen3_vl_moe", "awq", VL_MLP + "{}.{}", USUAL, True),
        ("granitemoe", "gptq", SPARSE + "experts.{}.{}", USUAL, True),
        ("llama4_text", "compressed nvfp4", "model.layers.0.feed_forward.experts.{}.{}", USUAL, True),
        ("gemma4_text", "awq", "model.layers.0.moe.experts.{}.{}", USUAL, True),
        ("gpt_oss", "compressed", MLP + "{}.{}", USUAL, True),
        ("gpt_oss", "gptq", MLP + "{1}.{0}", "gate_up_projs down_projs", False),
        ("nemotron_h", "fp8 tensor", "backbone.layers.0.mixer.experts.{}.{}", "up_proj down_proj", False),
    ],
)
def test_experts_that_are_stored_one_by_one(
    tmp_path, device, reports, model_type, layout, pattern, parts, grouped
):
    dense = mixture(model_type)
    check(write(tmp_path, dense, *one_by_one(dense, layout, pattern, parts)), dense, device, grouped, reports)


@pytest.mark.parametrize(
    ("model_type", "layout", "names", "transposed"),
    [
        ("qwen3_moe", "fp8 block", (MLP + "gate_up_proj", MLP + "down_proj"), False),
        ("qwen3_vl_moe", "fp8 block", (VL_MLP + "gate_up_proj", VL_MLP + "down_proj"), True),
        ("granitemoe", "fp8 block", (SPARSE + "input_linear.weight", SPARSE + "output_linear.weight"), False),
        ("gpt_oss", "gpt-oss", (MLP + "gate_up_proj", MLP + "down_proj"), False),
    ],
)
def test_stacked_experts(tmp_path, device, reports, model_type, layout, names, transposed):
    dense = mixture(model_type)
    folder = write(tmp_path, dense, *stacked(dense, layout, names, transposed))
    check(folder, dense, device, True, reports)


@pytest.mark.parametrize(
    ("model_type", "block", "router"),
    [("qwen3_moe", "model.layers.0.mlp.", "gate"), ("granitemoe", SPARSE, "router.layer")],
)
def test_a_quantized_router(tmp_path, device, reports, model_type, block, router):
    dense = mixture(model_type)
    stored, config = one_by_one(dense, "compressed", block + "experts.{}.{}", USUAL)
    weight = dense.get_submodule(block + router.partition(".")[0]).weight.data
    stored |= {f"{block}{router}.{name}": t for name, t in packed("compressed", weight, 0)[0].items()}
    check(write(tmp_path, dense, stored, config, re.escape(block)), dense, device, True, reports)


@pytest.mark.parametrize(
    ("model_type", "changes", "grouped"),
    [
        ("gpt_oss", {"swiglu_limit": 0.5}, True),
        ("gpt_oss", {"swiglu_alpha": 1.7}, False),
        ("qwen3_moe", {"hidden_act": "gelu_pytorch_tanh"}, True),
        ("qwen3_moe", {"hidden_act": "gelu"}, False),
    ],
)
def test_only_the_kernels_own_activations_are_grouped(
    tmp_path, device, reports, model_type, changes, grouped
):
    dense = mixture(model_type, **changes)
    folder = write(tmp_path, dense, *one_by_one(dense, "awq", MLP + "{}.{}", USUAL))
    check(folder, dense, device, grouped, reports)


GROUPED_AND_LOOPED = pytest.mark.parametrize(
    ("model_type", "changes"), [("qwen3_moe", {}), ("gpt_oss", {"swiglu_alpha": 1.0})]
)


@GROUPED_AND_LOOPED
def test_a_dense_expert_among_quantized_ones(tmp_path, device, reports, model_type, changes):
    dense = mixture(model_type, **changes)
    stored, config = one_by_one(dense, "gptq", MLP + "{}.{}", USUAL)
    stored = {name: t for name, t in stored.items() if ".1.up_proj." not in name or name.endswith("bias")}
    weight = list(layers_of(experts_of(dense), 1, USUAL.split()))[1][1]
    stored[MLP + "1.up_proj.weight"] = weight.copy_(weight.half())
    folder = write(tmp_path, dense, stored, config | {"dynamic": {r"-:.*\.1\.up_proj": {}}})
    with torch.no_grad():
        model = load(folder, device_map=device, dtype="float16", activations="float")
        assert experts_of(model).device.type == device
        assert_same_experts(experts_of(model), experts_of(dense), device)


@torch.no_grad()
def test_one_list_of_experts_for_text_and_images(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [6, 6, 4]}
    text = {key: size for key, size in SIZES.items() if key != "head_dim"} | SMALL
    text |= {"moe_num_experts": 2, "moe_k": 2, "moe_intermediate_size": [96, 64], "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 2}
    config = transformers.AutoConfig.for_model(
        "ernie4_5_vl_moe", text_config=text | {"mlp_layer_types": ["sparse"]}, vision_config=vision
    )
    dense = transformers.AutoModelForImageTextToText.from_config(config).eval()
    folder, dense = write_twins(tmp_path, dense, pattern=r"\.experts\.")
    model = load(folder, activations="float")
    model.save_pretrained(tmp_path / "saved")
    assert_same_file(tmp_path / "saved", folder)
    for kind in ("text", "vision"):
        name = f"model.language_model.layers.0.mlp.{kind}_moe.experts"
        assert_same_experts(model.get_submodule(name), dense.get_submodule(name), "cpu")


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (lambda t: t.pop(MLP + "down_proj_bias"), halfbyte.CheckpointError, "down_proj: no bias"),
        (lambda t: t.pop(MLP + "down_proj_scales"), halfbyte.CheckpointError, "scales: .* missing"),
        (lambda t: t.pop(MLP + "down_proj_blocks"), halfbyte.UnsupportedError, "only gate_up_proj is"),
        (lambda t: t.update({MLP + "down_proj_shift": torch.ones(3)}), halfbyte.UnsupportedError, "_shift"),
        (lambda t: t.update({name: t[name][:2] for name in t}), halfbyte.CheckpointError, r"\[3, rows"),
        (lambda t: t.update({name: t[name][:, :64] for name in t}), halfbyte.CheckpointError, "as in config"),
    ],
)
def test_stacks_that_do_not_fit(tmp_path, change, kind, message):
    dense = mixture("gpt_oss")
    stored, config = stacked(dense, "gpt-oss", (MLP + "gate_up_proj", MLP + "down_proj"))
    change(stored)
    with pytest.raises(kind, match=message):
        load(write(tmp_path, dense, stored, config))


@GROUPED_AND_LOOPED
@torch.no_grad()
def test_any_routing_copies_and_compiling(tmp_path, model_type, changes):
    dense = mixture(model_type, **changes)
    folder = write(tmp_path, dense, *one_by_one(dense, "awq", MLP + "{}.{}", USUAL))
    model, x = load(folder, activations="float"), torch.randn(4, 128)
    for top_k in (1, 3):
        weights, numbers = torch.rand(4, 3).topk(top_k)
        expected = experts_of(dense)(x, numbers, weights * (numbers != 1))
        numbers[numbers == 1] = 3  # No expert.
        assert error(experts_of(model)(x, numbers, weights), expected) < EXACT
    compiled = torch.compile(experts_of(model), fullgraph=True, backend="eager")
    assert error(compiled(x, numbers, weights), expected) < EXACT

    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.load_state_dict(model.state_dict())
        assert torch.equal(logits(twin, IDS), logits(model, IDS))


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("model_type", ["qwen3_moe", "llama4_text", "gpt_oss"])
@torch.no_grad()
def test_a_block_never_waits_for_the_device(device, model_type):
    model = quantize(mixture(model_type).to(device, torch.bfloat16))
    layer = model.model.layers[0]
    block = layer.mlp if hasattr(layer, "mlp") else layer.feed_forward
    x = torch.randn(1, 5, 128, device=device, dtype=torch.bfloat16)
    expected = block(x)[0]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # Waiting would spoil the capture.
        found = block(x)[0]
    graph.replay()
    assert torch.equal(found, expected)


@pytest.mark.parametrize(
    ("model_type", "weights", "saved_as"),
    [
        ("qwen3_moe", "int4", "up_proj"),
        ("mixtral", "int8", "w3"),
        ("llama4_text", "int4", "up_proj"),
        ("nemotron_h", "int4", "up_proj"),
        ("granitemoe", "int4", None),
        ("qwen3_vl_moe", "int8", None),
        ("gpt_oss", "int4", None),
        ("ergo", "int8", None),  # A norm follows each expert.
    ],
)
@torch.no_grad()
def test_rounded_experts_come_back_in_transformers(tmp_path, model_type, weights, saved_as):
    pytest.importorskip("compressed_tensors")
    model = mixture(model_type)
    dense = copy.deepcopy(experts_of(model))
    before = dict(dense.named_parameters(recurse=False))
    experts = experts_of(quantize(model, weights, activations="float"))
    size = sum(tensor.nbytes for tensor in experts.state_dict().values())
    assert size < {"int4": 0.16, "int8": 0.28}[weights] * sum(tensor.nbytes for tensor in before.values())
    for name, tensor in experts.dense_state().items():
        assert error(tensor, before[name]) < {"int4": 0.11, "int8": 0.008}[weights]
        before[name].copy_(tensor)
    assert_same_experts(copy.deepcopy(experts), dense, "cpu")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.save_pretrained(tmp_path)
    assert any("saved dense" in str(warning.message) for warning in caught) is (saved_as is None)
    names = load_file(tmp_path / "model.safetensors").keys()
    assert any(name.endswith(f"experts.1.{saved_as}.weight_packed") for name in names) is bool(saved_as)
    found = logits(model, IDS, use_cache=False)
    for again in (type(model).from_pretrained(tmp_path), load(tmp_path, activations="float")):
        assert error(logits(again, IDS, use_cache=False), found) < EXACT


@torch.no_grad()
def test_rounded_experts_of_a_16_bit_model(tmp_path, device):
    pytest.importorskip("compressed_tensors")
    mixture("qwen3_moe").bfloat16().save_pretrained(tmp_path / "dense")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense").to(device)
    quantize(model, activations="float").save_pretrained(tmp_path / "saved")
    assert torch.equal(
        logits(load(tmp_path / "saved", device=device, activations="float"), IDS), logits(model, IDS)
    )
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    for name, tensor in experts_of(model).dense_state().items():
        torch.testing.assert_close(getattr(experts_of(stock), name), tensor, rtol=0, atol=0)

    exact = logits(load(tmp_path / "saved", dtype="float32", activations="float"), IDS)[0]
    native = halfbyte.load(tmp_path / "saved", "cpu", activations="float").logits(IDS[0])
    assert error(torch.from_numpy(np.asarray(native)), exact) < EXACT


def test_only_the_experts_or_all_but_them(tmp_path):
    model = quantize(mixture("qwen3_moe"), activations="float", skip=["*.self_attn.*"])
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path, activations="float"), IDS), logits(model, IDS))
    assert not isinstance(experts_of(quantize(mixture("qwen3_moe"), skip=["*.experts"])), Experts)


def test_a_bad_expert_leaves_the_model_dense():
    model = mixture("qwen3_moe")
    experts_of(model).down_proj.data[2, 0, 0] = torch.inf
    names = list(model.state_dict())
    with pytest.raises(halfbyte.ArgumentError, match=r"experts\.2\.down_proj: weight: "):
        quantize(model)
    assert list(model.state_dict()) == names

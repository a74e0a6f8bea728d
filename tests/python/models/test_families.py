"""Qwen3.5, gpt-oss, Gemma, Phi, SmolLM3 and windowed models against Transformers, dense and quantized."""

import json
import re
import warnings
from functools import cache

import numpy as np
import pytest
from tiny_families import (
    EXPERTS,
    FAMILIES,
    YARN,
    change_config,
    load,
    logits_of,
    published,
    reference,
    text_config,
    write_family,
)
from tiny_models import TOLERANCES, random_ids, relative_error, write_model, write_tokenizer

import halfbyte
import packers
from float_layers import E4M3, FORMATS, random_layer
from halfbyte._cli import main
from halfbyte._formats import Checkpoint
from halfbyte._formats.tensors import StoredTensor
from halfbyte._models.config import decoder_config, gpu_dtype
from halfbyte._models.stacks import unstack
from halfbyte.quantization import quantize

IDS = random_ids(150)  # More than every window, than two pages, and than LongRoPE's original context.

on_each_device = pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", "float32"), ("cuda", "float16"), ("cuda", "bfloat16")], indirect=["device"]
)


@cache
def expected_logits(family):
    return logits_of(reference(family), IDS)


@on_each_device
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_those_of_transformers_in_any_chunks(tmp_path, family, device, dtype):
    write_family(tmp_path, family)
    for chunk in (None, 37, 1):
        found = load(tmp_path, device, dtype, prefill_chunk=chunk).logits(IDS)
        assert relative_error(found, expected_logits(family)) < TOLERANCES[dtype], chunk


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_decodes_as_transformers_reads(tmp_path, family, device):
    model = load(write_family(tmp_path, family), device, "float32" if device == "cpu" else "float16")
    prompts = [IDS[:120], IDS[5:8], IDS[20:80]]
    streams = [model.stream(prompt, 12, 1, seed=0, logprobs=20) for prompt in prompts]
    for prompt, stream in zip(prompts, streams, strict=True):
        logits = logits_of(reference(family), prompt + list(stream))[len(prompt) - 1 : -1]
        logprobs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        top = np.array([score.top for score in stream.logprobs])
        expected = np.take_along_axis(logprobs, top[..., 0].astype(int), 1)
        assert relative_error(top[..., 1], expected) < TOLERANCES[model.dtype]


@pytest.mark.parametrize("family", ["qwen3_5", "gpt_oss", "gemma4", "phi4"])
def test_weights_and_cache_in_8_bits(tmp_path, family, device):
    options = {"weights": "int8", "head": "int8", "kv_cache": "int8", "activations": "float"}
    found = load(write_family(tmp_path, family), device, "float16", **options).logits(IDS)
    assert 1e-4 < relative_error(found, expected_logits(family)) < 3e-2


def _rounded(pack, weight):
    """Its tensors, their config and the weight that they stand for."""
    if pack == "fp8":
        scales = np.full([-(-size // 128) for size in weight.shape], 2**-9, np.float32)
        codes = (weight * 2**9).astype(E4M3)
        return {"weight": codes, "weight_scale_inv": scales}, FORMATS["fp8 block"], codes.astype("f4") * 2**-9
    groups = np.arange(weight.shape[1]) // 32
    scales = (np.abs(weight).reshape(len(weight), -1, 32).max(-1) / 7 + 1e-4).astype(np.float16)
    codes = np.rint(weight / scales[:, groups]).astype(int) + 8
    layer = packers.Layer(4, 32, codes, np.full(scales.shape, 8), scales, groups)
    return *getattr(packers, pack)(layer), layer.weight()


def _one_by_one(tensors, experts):
    """As quantizers of linear layers store experts."""
    split = {}
    for name, values in tensors.items():
        block, found, stack = name.partition("experts.")
        parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for number in range(EXPERTS if found else 0):
            for part, rows in zip(parts, np.split(values[number], len(parts)), strict=True):
                split[f"{block}{experts}.{number}.{part}.weight"] = rows
    return split | {name: values for name, values in tensors.items() if "experts." not in name}


@pytest.mark.parametrize(
    ("family", "pack", "more"),
    [
        ("qwen3_5", "awq", "$^"),
        ("qwen3_5", "fp8", "$^"),
        ("qwen3_5_moe", "gptq", "$^"),
        ("qwen3_5", "compressed", "embed_tokens|in_proj_[ab]"),
        ("gemma3", "compressed", "embed_tokens"),
        ("gemma4", "gptq", "$^"),
        ("gemma4_moe", "compressed", "$^"),
        ("phi3", "awq", "$^"),
        ("phi4", "fp8", "$^"),
        ("smollm3", "gptq", "$^"),
    ],
)
def test_a_quantized_folder_is_its_dense_twin(tmp_path, device, family, pack, more):
    config, tensors = published(family)
    stored, dense = {}, {}
    for name, values in _one_by_one(tensors, "moe.experts" if "gemma" in family else "experts").items():
        if re.search(rf"(_proj|_qkv|_z|{more})\.weight", name):
            parts, settings, dense[name] = _rounded(pack, values.astype(np.float32))
            stored |= packers.flatten({name.removesuffix(".weight"): parts})
        else:
            stored[name] = dense[name] = values
    if "embed" in more:
        settings["config_groups"]["group_0"]["targets"].append("Embedding")
    write_model(tmp_path / "dense", config, dense)
    write_model(tmp_path / "quantized", {**config, "quantization_config": settings}, stored)
    expected = load(tmp_path / "dense").logits(IDS)
    assert 1e-2 < relative_error(expected, expected_logits(family)) < 0.5
    model = load(tmp_path / "quantized", device, activations="float")
    assert relative_error(model.logits(IDS), expected) < TOLERANCES[model.dtype]


@on_each_device
def test_gpt_oss_in_mxfp4(tmp_path, capsys, device, dtype):
    config, dense = published("gpt_oss")
    stored = dict(dense)
    for name in [name for name in dense if re.search(r"experts\.\w+_proj$", name)]:
        _, inputs, outputs = stored.pop(name).shape
        parts, _, weights = zip(
            *(random_layer("gpt-oss", outputs, inputs, seed) for seed in range(EXPERTS)), strict=True
        )
        blocks, scales = (np.stack([each[part] for each in parts]) for part in ("blocks", "scales"))
        weights = np.stack(weights)
        if "down" in name:  # The routers' channels.
            blocks[:, :EXPERTS] = weights[:, :EXPERTS] = 0
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        dense[name] = weights.swapaxes(1, 2).copy()
    write_model(tmp_path / "dense", config, dense)
    write_model(tmp_path / "packed", {**config, "quantization_config": FORMATS["gpt-oss"]}, stored)
    found = load(tmp_path / "packed", device, dtype, activations="float").logits(IDS)
    assert relative_error(found, load(tmp_path / "dense").logits(IDS)) < TOLERANCES[dtype]
    assert main(["inspect", str(tmp_path / "packed"), "--device", device]) == 0
    assert "MXFP4" in capsys.readouterr().out


def test_a_quantized_embedding_that_is_tied(tmp_path, capsys, device):
    config, tensors = published("smollm3")
    head = tensors.pop("model.embed_tokens.weight")
    parts, settings, _ = _rounded("compressed", head.astype(np.float32))
    settings["config_groups"]["group_0"]["targets"] = ["Embedding"]
    config["quantization_config"] = settings
    tensors |= packers.flatten({"model.embed_tokens": parts})
    write_model(tmp_path / "tied", config, tensors)
    with pytest.raises(halfbyte.ArgumentError, match=r"head: .* already quantized"):
        load(tmp_path / "tied", head="int8")
    with pytest.raises(halfbyte.UnsupportedError, match="a quantized embedding cannot be converted"):
        quantize(tmp_path / "tied", tmp_path / "out")
    assert main(["inspect", str(tmp_path / "tied"), "--device", device]) == 0
    assert ("embedding = head" in capsys.readouterr().out) == (device == "cpu")

    write_model(tmp_path / "own", config, tensors | {"lm_head.weight": -head})
    tied, own = (load(tmp_path / name, device).logits(IDS) for name in ("tied", "own"))
    assert relative_error(own, -tied) < 0.2


def test_the_default_type_on_a_gpu():
    found = {family: gpu_dtype(published(family)[0]).name for family in ("gemma3", "gpt_oss", "qwen3_5")}
    assert found == {"gemma3": "bfloat16", "gpt_oss": "bfloat16", "qwen3_5": "float16"}
    assert gpu_dtype({"model_type": "qwen3_5", "text_config": {"dtype": "bfloat16"}}).name == "bfloat16"


def test_an_expert_is_read_once_for_its_gate_and_up_projection():
    stack, reads = np.arange(48, dtype=np.float32).reshape(3, 4, 4), []
    stored = StoredTensor("float32", stack.shape, None, None, lambda row: reads.append(row) or stack[row])
    tensors = {"experts.gate_up_proj": stored}
    unstack(tensors, "", 3, None)
    np.testing.assert_array_equal(
        np.concatenate([each.read() for each in tensors.values()]), stack.reshape(-1, 4)
    )
    assert reads == [0, 1, 2]


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gemma4"])
def test_a_multimodal_folder_gives_its_text_model(tmp_path, family):
    whole, text = (write_family(tmp_path / str(wrapped), family, wrapped) for wrapped in (True, False))
    write_tokenizer(whole)
    with pytest.warns(halfbyte.CheckpointWarning, match="only the text model"):
        model = halfbyte.load(whole, "cpu")
    np.testing.assert_array_equal(model.logits(IDS[:9]), halfbyte.load(text, "cpu").logits(IDS[:9]))
    with pytest.raises(halfbyte.UnsupportedError, match="'image' is not supported, only text"):
        model.chat([{"role": "user", "content": [{"type": "image", "url": "cat.png"}]}])
    first = model.generate(IDS[:9], 1)
    assert load(change_config(whole, eos_token_id=first)).generate(IDS[:9], 1) == []


def test_the_head_of_a_multimodal_gemma3(tmp_path):
    config, tensors = published("gemma3")
    tensors["language_model.lm_head.weight"] = -tensors["language_model.model.embed_tokens.weight"]
    write_model(tmp_path, config, tensors)
    assert relative_error(load(tmp_path).logits(IDS), -expected_logits("gemma3")) < TOLERANCES["float32"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_config_that_transformers_has_saved_again(tmp_path, family):
    reference(family).config.save_pretrained(write_family(tmp_path, family, wrapped=False))
    assert relative_error(load(tmp_path).logits(IDS), expected_logits(family)) < TOLERANCES["float32"]


def test_a_gemma3_config_that_leaves_its_defaults_out():
    given = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 12, "sliding_window": 1024}
    config = decoder_config({"model_type": "gemma3", "text_config": given})
    assert (config.vocabulary_size, config.query_heads, config.kv_heads, config.head_size) == (
        262208,
        8,
        4,
        256,
    )
    found = [(spec.attention.window, spec.attention.rope.theta) for spec in config.layer_specs]
    assert found == ([(1024, 1e4)] * 5 + [(0, 1e6)]) * 2
    assert config.tied_head


def test_yarn_that_was_added_to_a_config():
    plain = text_config("mistral") | {"max_position_embeddings": 128}
    config = decoder_config(plain | {"rope_scaling": YARN})
    assert (config.max_context, config.rope.attention_factor) == (1024, pytest.approx(1.2079442))
    for more in ({"attn_factor": 1 / 1.2079442}, {"attention_factor": 1}):
        assert decoder_config(plain | {"rope_scaling": YARN | more}).rope.attention_factor == pytest.approx(1)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3", {"attn_logit_softcapping": 50}),
        ("gemma3", {"hidden_activation": "silu"}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma3", {"rope_parameters": {"rope_theta": 5}}),
        ("gemma4", {"hidden_size_per_layer_input": 256}),
        ("gemma4", {"num_kv_shared_layers": 1}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("gemma4", {"per_layer_config": {"01": {"sliding_window": 3}}}),
        ("gpt_oss", {"swiglu_alpha": 1}),
        ("gpt_oss", {"experts_per_token": 3}),
        ("gpt_oss", {"partial_rotary_factor": 0.5}),
        ("qwen3_5", {"linear_conv_kernel_dim": 3}),
        ("qwen3_5", {"attn_output_gate": False}),
        ("qwen3_5", {"output_gate_type": "sigmoid"}),
        ("qwen3_5", {"layer_types": ["linear_attention", "full_attention"]}),
        ("qwen3_5", {"model_type": "llama"}),
        ("qwen3_5_moe", {"norm_topk_prob": False}),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1]}}),
        ("smollm3", {"no_rope_layers": [1]}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_what_cannot_be_applied_is_refused_by_name(tmp_path, family, changes):
    (key,) = changes
    named = {"rope_parameters": "rope_theta", "rope_scaling": "short_factor", "model_type": "llama"}.get(
        key, key
    )
    with pytest.raises(
        (halfbyte.UnsupportedError, halfbyte.CheckpointError), match=rf"config\.json: .*{named}"
    ):
        load(change_config(write_family(tmp_path, family), **changes))


def test_a_rope_outside_the_text_config_is_refused():
    with pytest.raises(halfbyte.CheckpointError, match="rope_scaling: expected it in text_config"):
        decoder_config(published("qwen3_5")[0] | {"rope_scaling": YARN})


@pytest.mark.parametrize(
    ("family", "name", "shape", "message"),
    [
        ("gemma4", "model.language_model.layers.1.self_attn.v_proj.weight", (512, 128), "no place for"),
        ("gemma4", "model.language_model.layers.0.layer_scalar", (2,), r"expected shape \[1\]"),
        ("qwen3_5", "model.language_model.layers.0.linear_attn.conv1d.weight", (1024, 4), "three axes"),
        ("qwen3_5", "model.language_model.layers.0.linear_attn.conv1d.bias", (1024,), "no place for"),
        ("gpt_oss", "model.layers.0.mlp.experts.gate_up_proj", (4, 128, 255), "expected 3 axes"),
        ("gpt_oss", "model.layers.0.mlp.experts.gate_up_proj_blocks", (4, 256, 4, 16), "both hold the same"),
        ("mistral", "model.visual.weight", (1,), "no place for"),
    ],
)
def test_tensors_that_do_not_fit(tmp_path, family, name, shape, message):
    config, tensors = published(family)
    write_model(tmp_path, config, tensors | {name: np.ones(shape, np.float32)})
    with pytest.raises(halfbyte.CheckpointError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("family", "texts"),
    [
        (
            "qwen3_5_moe",
            [
                "(qwen3_5_moe, only its text model)",
                "2 with Gated DeltaNet of 2 key and 4 value heads of 128; 1 with 4 query and 2 KV heads",
                "of width 64, and a shared one of 96, in 3 blocks",
                "2.0 kB a token, 2.7 MB for the whole context",
                "float32, 561.2 kB a sequence",
            ],
        ),
        ("gemma4_moe", ["in a window of 40", "5.1 kB a token up to 40 and 4.1 kB beyond", "router 0-1"]),
        ("mistral", ["heads of 64 in a window of 40, vocabulary", "and 0 B beyond, 131.1 kB for the whole"]),
    ],
)
def test_inspect(tmp_path, capsys, family, texts):
    assert main(["inspect", str(write_family(tmp_path, family)), "--device", "cpu"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert [text for text in texts if text not in shown] == [], shown


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gemma4", "phi3", "smollm3"])
def test_quantize_rounds_a_text_model(tmp_path, family):
    quantize(write_family(tmp_path / "dense", family, wrapped=False), tmp_path / "out", bits=8)
    found = load(tmp_path / "out", activations="float").logits(IDS)
    assert 1e-4 < relative_error(found, expected_logits(family)) < 3e-2
    left = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["ignore"]
    assert {name.rpartition(".")[2] for name in left} - {"lm_head"} == (
        {"in_proj_a", "in_proj_b"} if family == "qwen3_5" else set()
    )


@pytest.mark.filterwarnings("ignore:.*Transformers cannot read")
@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"mistral", "qwen2", "phi4"}))
def test_quantize_calibrates_every_family(tmp_path, family, device):
    """On the tokens that it saw, a fit is far better than rounding, unless a step or a factor is wrong."""
    dense, errors = write_family(tmp_path / "dense", family, wrapped=False), []
    for options in ({"method": "rtn"}, {"calibration": IDS}):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*too few for GPTQ")
            quantize(dense, tmp_path / "out", "compressed-tensors", device=device, force=True, **options)
        found = load(tmp_path / "out", activations="float").logits(IDS)
        errors.append(relative_error(found, expected_logits(family)))
    assert errors[1] < 0.6 * errors[0]


def test_quantize_writes_gpt_oss_as_it_is_published(tmp_path):
    config, tensors = published("gpt_oss")
    levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
    random, exact, free = np.random.default_rng(0), "model.layers.0.mlp.experts.down_proj", "gate_up_proj"
    groups = (len(tensors[exact]), 4, 32, 128)  # The inputs come first.
    largest = random.integers(1, 9, (len(tensors[exact]), 4, 1, 128))
    values = levels[random.integers(0, largest, groups)] * random.choice([-1, 1], groups)
    tensors[exact] = np.ldexp(values, random.integers(-12, -4, largest.shape)).reshape(-1, 128, 128)
    write_model(tmp_path / "dense", config, tensors | {exact: tensors[exact].astype(np.float32)})
    for force in (False, True):
        quantize(tmp_path / "dense", tmp_path / "out", force=force)
    written = Checkpoint(tmp_path / "out")

    def groups_of(name):
        blocks, scales = written.tensor(f"{name}_blocks"), written.tensor(f"{name}_scales")
        codes = np.stack([blocks & 15, blocks >> 4], -1).reshape(*scales.shape, 32)
        found = np.ldexp(np.concatenate([levels, -levels])[codes], scales[..., None].astype(int) - 127)
        return found, tensors[name].astype(np.float32).swapaxes(1, 2).reshape(found.shape)

    np.testing.assert_array_equal(*groups_of(exact))
    found, dense = groups_of(exact.replace("down_proj", free))
    tried = (np.abs(np.abs(dense)[..., None] - levels * 2.0**power).min(-1) for power in range(-8, 0))
    least = np.min([np.square(errors).sum(-1) for errors in tried], 0)
    np.testing.assert_allclose(np.square(found - dense).sum(-1), least, rtol=1e-4)
    assert written.tensor("model.layers.0.self_attn.q_proj.weight").dtype == "bfloat16"

    with pytest.raises(halfbyte.ArgumentError, match="bits: gpt-oss's format mxfp4 is plain rounding"):
        quantize(tmp_path / "dense", tmp_path / "other", bits=8)
    tensors[exact][2, 5, 7] = np.nan
    write_model(tmp_path / "nan", config, tensors | {exact: tensors[exact].astype(np.float32)})
    with pytest.raises(halfbyte.CheckpointError, match=r"down_proj, expert 2: .* NaN in row 7"):
        quantize(tmp_path / "nan", tmp_path / "other")
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_quantize_keeps_the_other_parts_of_a_multimodal_folder(tmp_path, family):
    dense = write_family(tmp_path / "dense", family)
    (dense / "preprocessor_config.json").write_text("{}")
    with pytest.raises(halfbyte.UnsupportedError, match="multimodal checkpoint can be written only as"):
        quantize(dense, tmp_path / "out", "awq")
    quantize(dense, tmp_path / "out", bits=8)
    assert (tmp_path / "out/preprocessor_config.json").exists()
    written = Checkpoint(tmp_path / "out")
    others = [name.removesuffix(".weight") for name in published(family)[1] if name.endswith(".fc.weight")]
    assert [written.method.quantizes(module) for module in others] == [False, False]
    assert all(written.tensor(f"{module}.weight").all() for module in others)
    with pytest.warns(halfbyte.CheckpointWarning, match="only the text model"):
        found = halfbyte.load(tmp_path / "out", "cpu", activations="float").logits(IDS)
    assert 1e-4 < relative_error(found, expected_logits(family)) < 3e-2

"""Mixtures of experts and Granite in `load`, against the Transformers models that wrote their checkpoints."""

import copy
import json
import re
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import halfbyte
import packers
from halfbyte._cli import main
from halfbyte.quantization import quantize

torch = pytest.importorskip("torch")

from twin_models import dense_model, error, logits, write_twins  # noqa: E402

TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}
GRANITE = {
    "head_dim": ...,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.03,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "rms_norm_eps": 0.1,
    "attention_bias": True,
    "tie_word_embeddings": True,
}
MODELS = {
    "qwen3_moe": ("qwen3_moe", {"num_experts": 5, "norm_topk_prob": True}),
    "qwen3_moe_partly": (
        "qwen3_moe",
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "granite": ("granite", GRANITE | {"mlp_bias": True}),
    "granitemoe": ("granitemoe", GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 3}),
}


@cache
def model_of(name):
    model_type, changes = MODELS[name]
    model = dense_model(model_type, **{"initializer_range": 0.06} | changes)
    for key, parameter in model.named_parameters():
        if "norm" in key:
            parameter.data.uniform_(0.5, 1.5)
    return model


def clear_prompt(model, length=18):
    """Tokens whose choices of experts are so clear that rounding to 16 bits changes none."""
    margins = []

    def record(router, inputs, outputs):
        ranked = outputs[0].reshape(96, -1, router.num_experts)[:, -1].sort(descending=True).values
        margins.append(ranked[:, router.top_k - 1] - ranked[:, router.top_k])

    routers = [module for module in model.modules() if type(module).__name__.endswith("TopKRouter")]
    hooks = [router.register_forward_hook(record) for router in routers]
    ids = []
    while len(ids) < length:
        margins[:] = [torch.linspace(9, 10, 96)]
        logits(model, torch.tensor([[*ids, token] for token in range(96)]))
        ranked = torch.stack(margins).amin(0).argsort(descending=True).tolist()
        ids.append(next(token for token in ranked if token not in ids))
    for hook in hooks:
        hook.remove()
    return ids


@cache
def prompt_of(name):
    return clear_prompt(model_of(name))


def error_against(model, loaded, ids):
    return error(torch.from_numpy(loaded.logits(ids)), logits(model, torch.tensor([ids]))[0])


def save(folder, name, **changes):
    model_of(name).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not ...}))
    return folder


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", "float32"), ("cuda", "float16"), ("cuda", "bfloat16")], indirect=["device"]
)
def test_logits_are_those_of_transformers(tmp_path, name, device, dtype):
    loaded = halfbyte.load(save(tmp_path, name), device, dtype)
    assert error_against(model_of(name), loaded, prompt_of(name)) < TOLERANCES[dtype]


@pytest.mark.parametrize("name", MODELS)
def test_any_tokens_and_their_continuation_in_float32(tmp_path, name):
    model, loaded = model_of(name), halfbyte.load(save(tmp_path, name), "cpu")
    ids = np.random.default_rng(0).integers(1, 96, 100).tolist()
    assert error_against(model, loaded, ids) < 1e-4
    made = loaded.generate([ids[:9], ids[:4], ids[:30]], max_tokens=6)[0]
    assert made == logits(model, torch.tensor([ids[:9] + made]))[0, 8:-1].argmax(-1).tolist()


def test_experts_stacked_as_transformers_holds_them(tmp_path):
    model = model_of("qwen3_moe")
    model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert error_against(model, halfbyte.load(tmp_path, "cpu"), prompt_of("qwen3_moe")) < 1e-4


@pytest.mark.filterwarnings("ignore:.*stored dense:halfbyte.CheckpointWarning")
def test_stacks_that_transformers_rounds_to_fp8(tmp_path):
    from safetensors.torch import save_file as save_tensors
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    model, config = copy.deepcopy(model_of("qwen3_moe")), FineGrainedFP8Config(weight_block_size=(32, 64))
    quantizer, state = SimpleNamespace(quantization_config=config), model.state_dict()
    for name, stack in model.named_parameters():
        if ".experts." in name:
            stored = Fp8Quantize(quantizer).convert({name: stack.detach()})
            state.update(stored)
            stack.data = Fp8Dequantize(quantizer)._dequantize_one(*stored.values(), torch.float32)
    assert state["model.layers.0.mlp.experts.gate_up_proj_scale_inv"].shape == (5, 4, 2)
    model.config.quantization_config = config
    model.config.save_pretrained(tmp_path)
    save_tensors(state, tmp_path / "model.safetensors", {"format": "pt"})
    assert error_against(model, halfbyte.load(tmp_path, "cpu"), prompt_of("qwen3_moe")) < 1e-4


@pytest.mark.filterwarnings("ignore:.*stored dense:halfbyte.CheckpointWarning")
@pytest.mark.parametrize(
    ("name", "pack", "pattern", "options"),
    [
        ("mixtral", packers.gptq, r"experts\.\d\.", {"shuffled": True}),
        ("qwen3_moe", packers.awq, r"experts\.[0134]\.", {}),
        ("qwen3_moe", packers.compressed, r"experts\.\d\.(up|down)", {"bits": 8}),
    ],
)
def test_quantized_checkpoints(tmp_path, device, name, pack, pattern, options):
    folder, twin = write_twins(tmp_path, model_of(name), pack, pattern, **options)
    dtype = "float32" if device == "cpu" else "float16"
    loaded = halfbyte.load(folder, device, dtype, activations="float")
    assert error_against(twin, loaded, clear_prompt(twin, 6)) < TOLERANCES[dtype]


@pytest.mark.parametrize("name", ["mixtral", "granitemoe"])
def test_loading_rounds_the_experts(tmp_path, name):
    dense, int8, int4 = (
        halfbyte.load(save(tmp_path, name), "cpu", weights=w) for w in (None, "int8", "int4")
    )
    assert int4.nbytes < 0.65 * int8.nbytes < 0.65 * 0.35 * dense.nbytes
    errors = [error_against(model_of(name), loaded, prompt_of(name)) for loaded in (int8, int4)]
    assert errors[0] < 0.03
    assert 3 * errors[0] < errors[1] < 0.4


def test_inspect_gives_the_experts_of_all_blocks_one_row(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert main(["inspect", str(save(tmp_path, "granitemoe")), "--device", "cpu", "--weights", "int4"]) == 0
    text = capsys.readouterr().out
    assert "3 of 5 for each token, of width 192, in 2 blocks" in text
    assert re.search(r"^router +0-1 +5 x 128 +dense", text, re.MULTILINE)
    assert len(re.findall(r"^experts' gate \+ up +0-1 +384 x 128 +rounded at load", text, re.MULTILINE)) == 1


@pytest.mark.parametrize(
    ("name", "changes", "error_type", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 5}, halfbyte.CheckpointError, "top_k: expected 1 to 4, found 5"),
        ("mixtral", {"num_local_experts": 3}, halfbyte.CheckpointError, r"no place for .*experts\.3\."),
        ("mixtral", {"num_local_experts": ...}, halfbyte.CheckpointError, r"no weights for .*experts\.4\."),
        ("mixtral", {"num_experts": 2}, halfbyte.CheckpointError, "expected one number"),
        ("mixtral", {"residual_multiplier": 0.5}, halfbyte.UnsupportedError, "residual_multiplier"),
        ("qwen3_moe", {"mlp_only_layers": ["0"]}, halfbyte.CheckpointError, "mlp_only_layers"),
        ("qwen3_moe", {"moe_intermediate_size": 32}, halfbyte.CheckpointError, r"expected shape \[32, 128\]"),
        ("granite", {"num_local_experts": 2}, halfbyte.UnsupportedError, "num_local_experts"),
        ("granite", {"logits_scaling": 0}, halfbyte.CheckpointError, "logits_scaling"),
        ("granitemoe", {"num_local_experts": 4}, halfbyte.CheckpointError, r"input_linear.*shape \[4, 2 \*"),
    ],
)
def test_configs_that_disagree_are_refused(tmp_path, name, changes, error_type, message):
    with pytest.raises(error_type, match=message):
        halfbyte.load(save(tmp_path, name, **changes), "cpu")


def test_a_tensor_beside_the_stacks_is_refused(tmp_path):
    file = save(tmp_path, "granitemoe") / "model.safetensors"
    extra = {"model.layers.1.block_sparse_moe.input_linear.weight_scale": np.ones(5, np.float32)}
    save_file(load_file(file) | extra, file)
    with pytest.raises(halfbyte.CheckpointError, match=r"no place for .*input_linear\.weight_scale"):
        halfbyte.load(tmp_path, "cpu")


@pytest.mark.parametrize("format", ["awq", "gptq", "compressed-tensors"])
def test_quantize_rounds_the_experts_and_keeps_the_router(tmp_path, format):
    quantize(save(tmp_path / "dense", "qwen3_moe"), tmp_path / "out", format, method="rtn", group_size=32)
    names = load_file(tmp_path / "out/model.safetensors").keys()
    assert "model.layers.0.mlp.gate.weight" in names
    assert not [name for name in names if ".experts." in name and name.endswith(".weight")]
    loaded = halfbyte.load(tmp_path / "out", "cpu")
    assert error_against(model_of("qwen3_moe"), loaded, prompt_of("qwen3_moe")) < 0.4


def test_experts_that_see_no_token_are_still_rounded_well(tmp_path):
    """One token, repeated, reaches three of Granite's five experts in the first block."""
    source, errors = save(tmp_path / "dense", "granitemoe"), []
    for options in ({"method": "rtn"}, {"calibration": [7] * 256 + list(range(64)), "context": 64}):
        with pytest.warns(RuntimeWarning, match="Transformers cannot read"):
            quantize(source, tmp_path / "out", group_size=32, device="cpu", force=True, **options)
        loaded = halfbyte.load(tmp_path / "out", "cpu")
        errors.append(error_against(model_of("granitemoe"), loaded, prompt_of("granitemoe")))
    assert errors[1] < 1.2 * errors[0]


def test_granite_is_calibrated_on_its_own_activations(tmp_path):
    """GPTQ must make the same codes for a Llama whose weights hold Granite's scales, all powers of two."""
    scales = {"embedding_multiplier": 4, "attention_multiplier": 1 / 32, "residual_multiplier": 1 / 4}
    granite = save(tmp_path / "granite", "granite", **scales)
    neutral = dict.fromkeys([*scales, "logits_scaling", "architectures"], ...)
    llama = save(tmp_path / "llama", "granite", model_type="llama", **neutral)
    tensors = load_file(llama / "model.safetensors")
    for name, tensor in tensors.items():
        tensor *= 4 if "embed" in name else 1 / 4 if re.search(r"\.(q|o|down)_proj", name) else 1
    save_file(tensors, llama / "model.safetensors")
    ids, codes = np.random.default_rng(0).integers(0, 96, 512).tolist(), []
    for folder in (granite, llama):
        quantize(
            folder,
            folder.with_suffix(".out"),
            "gptq",
            method="gptq",
            calibration=ids,
            context=64,
            device="cpu",
        )
        codes.append(
            load_file(folder.with_suffix(".out") / "model.safetensors")["model.layers.1.mlp.up_proj.qweight"]
        )
    np.testing.assert_array_equal(*codes)

"""What `load` takes and what it refuses."""

import json
import subprocess
import sys

import numpy as np
import pytest
import transformers
from tiny_models import random_tensors, tiny_config, write_model

import halfbyte
from halfbyte._models.config import decoder_config
from halfbyte._models.options import model_options
from halfbyte._models.source import DecoderSource
from halfbyte.quantization import quantize

UP = "model.layers.1.mlp.up_proj"


def load_with_config(folder, **changes):
    write_model(folder, tiny_config(**changes), random_tensors(tiny_config()))
    return halfbyte.load(folder, "cpu")


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"model_type": "gemma2"}, "gemma2.*halfbyte.transformers"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "gelu"),
        (
            {"rope_scaling": {"rope_type": "yarn", "factor": 4, "llama_4_scaling_beta": 0.1}},
            "llama_4_scaling",
        ),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope", "long_mscale": 1.2}}, "long_mscale"),
        ({"rope_parameters": {"rope_type": "default", "mrope_section": [1]}}, "mrope_section"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"partial_rotary_factor": 0.25}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
    ],
)
def test_other_arithmetic_is_refused_by_name(tmp_path, changes, name):
    with pytest.raises(halfbyte.UnsupportedError, match=rf"config\.json: .*{name}"):
        load_with_config(tmp_path, **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": None}, "model_type: expected a name, found nothing"),
        ({"hidden_size": "128"}, "hidden_size: expected a whole number"),
        ({"vocab_size": 10**30}, "vocab_size"),
        ({"num_hidden_layers": 10**9}, "layers: expected 1 to"),
        ({"num_key_value_heads": 3}, "multiple of the 3 KV heads"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"rope_scaling": {"factor": 2}}, "rope_type"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
        ({"num_hidden_layers": 3}, r"no weights for 'model\.layers\.2"),
        ({"num_hidden_layers": 1}, r"no place for 'model\.layers\.1"),
        ({"intermediate_size": 128}, r"gate_proj\.weight: expected shape \[128, 128\] .* \[192, 128\]"),
        ({"model_type": "qwen2"}, r"q_proj\.bias: this weight is missing"),
        ({"model_type": "qwen3"}, "no weights for .*q_norm"),
    ],
)
def test_a_config_that_does_not_fit(tmp_path, changes, message):
    with pytest.raises(halfbyte.CheckpointError, match=message) as raised:
        load_with_config(tmp_path, **changes)
    assert str(raised.value).count(str(tmp_path)) == 1


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("lm_head.weight", None, "no weights for 'lm_head'"),
        (f"{UP}.bias", np.ones(192), "the config gives this layer no bias"),
        (f"{UP}.lora_A.weight", np.ones((4, 128)), "no place for"),
        (f"{UP}.weight_scale", np.ones((192, 1)), "weight_scale"),
        ("model.norm.bias", np.ones(128), "no place for 'model.norm.bias'"),
        ("model.layers.0.self_attn.q_norm.weight", np.ones(64), "no place for"),
        ("model.norm.weight", np.ones(127), r"expected shape \[128\], found \[127\]"),
        ("model.norm.weight", np.full(128, np.nan), "expected finite values"),
        (f"{UP}.weight", np.full((192, 128), np.inf), r"up_proj\.weight: expected finite values"),
    ],
)
def test_tensors_that_do_not_fit(tmp_path, name, values, message):
    tensors = random_tensors(tiny_config())
    tensors.pop(name, None)
    write_model(
        tmp_path, tiny_config(), tensors if values is None else {**tensors, name: values.astype("f2")}
    )
    with pytest.raises((halfbyte.CheckpointError, halfbyte.UnsupportedError), match=message):
        halfbyte.load(tmp_path, "cpu", weights="int8")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_dense_weights_must_be_finite(tmp_path, dtype):
    tensors = {name: values.astype(dtype) for name, values in random_tensors(tiny_config()).items()}
    for value in (np.nan, -np.inf):
        tensors[f"{UP}.weight"][-1, -1] = value
        write_model(tmp_path, tiny_config(), tensors)
        with pytest.raises(halfbyte.CheckpointError, match=r"up_proj\.weight: expected finite values"):
            halfbyte.load(tmp_path, "cpu")


def test_a_tied_embedding_may_be_stored_as_the_head(tmp_path):
    config = tiny_config(tie_word_embeddings=True)
    tensors = write_model(tmp_path / "plain", config)
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    write_model(tmp_path / "head", config, tensors)
    plain, other = (halfbyte.load(tmp_path / name, "cpu") for name in ("plain", "head"))
    np.testing.assert_array_equal(other.logits([1, 2]), plain.logits([1, 2]))


def test_a_stored_head_counts_whatever_the_config_says(tmp_path):
    untied = load_with_config(tmp_path).logits([1, 2])
    np.testing.assert_array_equal(load_with_config(tmp_path, tie_word_embeddings=True).logits([1, 2]), untied)
    quantize(tmp_path, tmp_path.with_name("own-head"), method="rtn")
    assert (
        json.loads((tmp_path.with_name("own-head") / "config.json").read_text())["tie_word_embeddings"]
        is False
    )


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3"])
def test_absent_keys_mean_what_they_do_in_transformers(model_type):
    sizes = {
        "vocab_size": 8,
        "hidden_size": 4096,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 64,
    }
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    ours = decoder_config({"model_type": model_type, "rope_scaling": rope, **sizes})
    theirs = transformers.AutoConfig.for_model(model_type, rope_scaling=dict(rope), **sizes)
    assert (ours.kv_heads, ours.head_size) == (theirs.num_key_value_heads, getattr(theirs, "head_dim", 64))
    assert ours.max_context == theirs.max_position_embeddings
    assert ours.layer_spec(0).attention.window == (getattr(theirs, "sliding_window", None) or 0)
    assert ours.norm_epsilon == np.float32(theirs.rms_norm_eps)
    assert ours.rope.theta == theirs.rope_parameters["rope_theta"]
    assert ours.rope.original_context == theirs.rope_parameters["original_max_position_embeddings"]


def test_a_message_that_quotes_a_long_value_is_short(tmp_path):
    with pytest.raises(halfbyte.CheckpointError, match="hidden_size: expected a whole number") as raised:
        load_with_config(tmp_path, hidden_size="a" * 10**6)
    assert len(str(raised.value)) < 1000


def test_tensors_that_change_nothing_are_accepted(tmp_path):
    config = tiny_config(tie_word_embeddings=True)
    tensors = write_model(tmp_path / "plain", config)
    extras = {
        "lm_head.weight": tensors["model.embed_tokens.weight"].copy(),
        f"{UP}.bias": np.zeros(192, np.float16),
        "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(32, np.float32),
        "model.layers.0.self_attn.k_scale": np.ones(1, np.float32),
        "model.layers.0.self_attn.v_scale": np.ones(1, np.float32),
    }
    write_model(
        tmp_path / "extras", {**config, "hidden_act": "SiLU", "model_type": "Llama"}, tensors | extras
    )
    plain, other = (halfbyte.load(tmp_path / name, "cpu") for name in ("plain", "extras"))
    assert other.nbytes == plain.nbytes
    np.testing.assert_array_equal(other.logits([1, 2]), plain.logits([1, 2]))


SLIDING = {"sliding_window": 100, "use_sliding_window": True}


@pytest.mark.parametrize(
    ("changes", "windows"),
    [
        ({"model_type": "mistral", "sliding_window": 100}, [100, 100]),
        ({"model_type": "mistral", "sliding_window": None}, [0, 0]),
        ({"model_type": "mistral", "layer_types": ["full_attention", "sliding_attention"]}, [0, 4096]),
        ({"model_type": "mixtral"}, [0, 0]),
        ({"model_type": "mixtral", "sliding_window": 100}, [100, 100]),
        ({"model_type": "qwen2", "sliding_window": 100, "max_window_layers": 0}, [0, 0]),
        ({"model_type": "qwen2", **SLIDING}, [0, 0]),
        ({"model_type": "qwen2", **SLIDING, "max_window_layers": 0}, [100, 100]),
        ({"model_type": "qwen3", **SLIDING, "max_window_layers": 1}, [0, 100]),
        ({"model_type": "qwen3_moe", **SLIDING, "max_window_layers": 1}, [100, 100]),
    ],
)
def test_which_layers_slide(changes, windows):
    config = decoder_config(tiny_config(**changes))
    assert [spec.attention.window for spec in config.layer_specs] == windows
    assert config.max_context == 512


@pytest.mark.parametrize(
    "option",
    [
        {"weights": "int3"},
        {"dtype": "int8"},
        {"kv_cache": "fp8"},
        {"activations": "half"},
        {"max_context": 513},
        {"max_batch": 0},
        {"prefill_chunk": 1.5},
        {"revision": "main"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_wrong_options(tmp_path, option):
    write_model(tmp_path, tiny_config())
    with pytest.raises(halfbyte.ArgumentError, match=f"^{next(iter(option))}: "):
        halfbyte.load(tmp_path, "cpu", **option)


def test_a_quantized_checkpoint_is_not_rounded_again(fixtures):
    with pytest.raises(halfbyte.ArgumentError, match="already quantized"):
        halfbyte.load(fixtures / "llm/models/llama-awq-gemm", "cpu", weights="int8")


@pytest.mark.parametrize(("key", "saved"), [("torch_dtype", "bfloat16"), ("dtype", "float16")])
def test_default_dtype(tmp_path, device, key, saved):
    write_model(tmp_path, tiny_config(**{key: saved}))
    assert halfbyte.load(tmp_path, device).dtype == ("float32" if device == "cpu" else saved)
    assert halfbyte.load(tmp_path, device, dtype=np.float16).dtype == "float16"


def test_progress_rises_to_the_total_and_may_interrupt(tmp_path):
    tensors = write_model(tmp_path, tiny_config())
    total = sum(values.size for values in tensors.values() if values.ndim == 2)
    calls = []
    halfbyte.load(tmp_path, "cpu", progress=lambda *call: calls.append(call))
    assert calls == sorted(set(calls))
    assert (calls[0], calls[-1]) == ((0, total), (total, total))

    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        halfbyte.load(tmp_path, "cpu", progress=interrupt)


def check_plan(folder, device, weights=None):
    """The plan's bytes are those of the loaded layers, which leaves the norms and the rotary frequencies."""
    source = DecoderSource(folder, model_options(device, None, weights, None, "auto"), None)
    layers = source.plan()
    norms = sum(tensor.shape[0] for name, tensor in source.checkpoint.tensors.items() if "norm" in name)
    vector_bytes = 4 * (norms + source.config.head_size // 2)
    assert sum(layer.bytes for layer in layers) + vector_bytes == source.load(None).memory_use().weight_bytes
    return [len(layer.parts) for layer in layers]


@pytest.mark.parametrize("weights", [None, "int4", "int8"])
def test_the_plan_is_what_gets_loaded(tmp_path, device, weights):
    write_model(tmp_path, tiny_config(hidden_size=100, intermediate_size=170))
    assert check_plan(tmp_path, device, weights) == [1, *[3, 1, 2, 1] * 2, 1]


@pytest.mark.parametrize(
    ("name", "parts"),
    [("llama-gptq-dynamic", [1, 3, 1, 2, 1, 3, 1, 1, 1, 1, 1]), ("qwen2-gptq-actorder", [1] * 15)],
)
def test_the_plan_of_projections_that_cannot_be_joined(fixtures, device, name, parts):
    assert check_plan(fixtures / "llm/models" / name, device) == parts


def test_a_config_with_a_byte_order_mark(tmp_path):
    write_model(tmp_path, tiny_config())
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(), indent=1), "utf-8-sig", newline="\r\n")
    assert halfbyte.load(tmp_path, "cpu").vocabulary_size == 272


def test_names_in_a_config_may_be_upper_case(tmp_path):
    def logits(spell):
        names = {"model_type": spell("llama"), "hidden_act": spell("silu")}
        rope = {"rope_type": spell("linear"), "factor": 2}
        model = load_with_config(
            tmp_path, **names, layer_types=[spell("full_attention")] * 2, rope_scaling=rope
        )
        return model.logits([1, 2, 3])

    np.testing.assert_array_equal(logits(str.upper), logits(str.lower))


@pytest.mark.parametrize(
    ("key", "limit"),
    [
        *((key, 2**24) for key in ("vocab_size", "hidden_size", "intermediate_size")),
        *((key, 4096) for key in ("num_hidden_layers", "num_attention_heads", "head_dim")),
    ],
)
def test_the_limits_are_those_of_the_manual(key, limit):
    decoder_config(tiny_config(**{key: limit}))
    with pytest.raises(halfbyte.CheckpointError, match=f"expected 1 to {limit}, found {limit + 1}"):
        decoder_config(tiny_config(**{key: limit + 1}))


def test_a_header_beyond_the_limit(tmp_path):
    write_model(tmp_path, tiny_config())
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write((10**8 + 1).to_bytes(8, "little"))
        file.truncate(10**8 + 9)
    with pytest.raises(halfbyte.CheckpointError, match=r"model\.safetensors: .*header too large"):
        halfbyte.load(tmp_path, "cpu")


def test_a_whole_config_without_a_tokenizer_needs_no_transformers(tmp_path):
    whole = {"head_dim": 64, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": False}
    write_model(tmp_path, tiny_config(**whole))
    code = "import sys, halfbyte; halfbyte.load(sys.argv[1], 'cpu'); print('transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True) == "False\n"

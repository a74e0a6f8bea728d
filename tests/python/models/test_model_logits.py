"""The decoder's arithmetic, against NumPy, the upstream packers' fixtures and Transformers."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from tiny_models import (
    TOLERANCES,
    expected_logits,
    on_every_device_and_dtype,
    random_ids,
    random_tensors,
    relative_error,
    tiny_config,
    write_model,
)

import halfbyte

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "llama2": {"num_key_value_heads": 4, "rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3": {"rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE, "head_dim": 128},
    "llama3-v5-keys": {"rope_parameters": {**LLAMA3_ROPE, "rope_theta": 5e5}},
    "llama-biases": {"attention_bias": True, "mlp_bias": True},
    "odd-sizes": {"hidden_size": 100, "intermediate_size": 170, "vocab_size": 259, "num_attention_heads": 6},
    "mistral": {"model_type": "mistral", "num_key_value_heads": 1, "sliding_window": None},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True, "sliding_window": 16},
    "qwen3": {"model_type": "qwen3", "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
}


@on_every_device_and_dtype
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_numpy(tmp_path, device, dtype, variant):
    config = tiny_config(**VARIANTS[variant])
    tensors = write_model(tmp_path, config)
    ids = random_ids(80)
    logits = halfbyte.load(tmp_path, device, dtype).logits(ids)
    assert logits.dtype == np.float32
    assert relative_error(logits, expected_logits(config, tensors, ids)) < TOLERANCES[dtype]


@pytest.mark.parametrize("chunk", [1, 7, 64, 300])
def test_any_prefill_chunk_gives_the_logits(tmp_path, device, chunk):
    tensors = write_model(tmp_path, tiny_config())
    ids = random_ids(290)
    model = halfbyte.load(tmp_path, device, prefill_chunk=chunk)
    error = relative_error(model.logits(ids), expected_logits(tiny_config(), tensors, ids))
    assert error < TOLERANCES[model.dtype]


@pytest.mark.parametrize("weights", [None, "int4"])
def test_batch_invariant_logits_do_not_depend_on_the_chunk(tmp_path, device, weights):
    write_model(tmp_path, tiny_config())
    whole, *others = (
        halfbyte.load(tmp_path, device, weights=weights, batch_invariant=True, prefill_chunk=chunk).logits(
            random_ids(90)
        )
        for chunk in (90, 1, 17)
    )
    for logits in others:
        np.testing.assert_array_equal(logits, whole)


def test_a_bias_of_zeros_is_still_a_bias(tmp_path):
    config = tiny_config(model_type="qwen2")
    tensors = random_tensors(config)
    tensors["model.layers.0.self_attn.q_proj.bias"][:] = 0
    write_model(tmp_path, config, tensors)
    ids = random_ids(5)
    assert (
        relative_error(halfbyte.load(tmp_path, "cpu").logits(ids), expected_logits(config, tensors, ids))
        < 1e-4
    )


def test_projections_of_different_types_run_apart(tmp_path, device):
    config = tiny_config(attention_bias=True, mlp_bias=True)
    tensors = random_tensors(config)
    for name in ("model.layers.0.self_attn.k_proj.weight", "model.layers.1.mlp.gate_proj.weight"):
        tensors[name] = tensors[name].astype(np.float32)
    write_model(tmp_path, config, tensors)
    model = halfbyte.load(tmp_path, device)
    ids = random_ids(20)
    assert relative_error(model.logits(ids), expected_logits(config, tensors, ids)) < TOLERANCES[model.dtype]


@pytest.mark.parametrize("variant", ["llama-biases", "odd-sizes"])
@pytest.mark.parametrize("bits", [4, 8])
def test_rounding_at_load_keeps_weights_that_lie_on_a_grid(tmp_path, device, variant, bits):
    config = tiny_config(**VARIANTS[variant])
    tensors = random_tensors(config)
    low, high, step = (-6, 9, 2**-6) if bits == 4 else (-127, 127, 2**-9)
    for name, values in tensors.items():
        if name.endswith("proj.weight"):
            values[:] = np.clip(np.round(values / step), low, high) * step
            values[:, 0::32], values[:, 1::32] = low * step, high * step
    write_model(tmp_path, config, tensors)
    model = halfbyte.load(tmp_path, device, weights=f"int{bits}", activations="float")
    if variant != "odd-sizes":  # There the padding may outweigh the saving.
        assert model.nbytes < halfbyte.load(tmp_path, device).nbytes * (bits + 2) / 12
    ids = random_ids(20)
    assert relative_error(model.logits(ids), expected_logits(config, tensors, ids)) < TOLERANCES[model.dtype]


FIXTURE_MODELS = ["llama-awq-gemm", "llama-gptq-dynamic", "qwen2-gptq-actorder", "qwen3-ct-w4a16"]


@on_every_device_and_dtype
@pytest.mark.parametrize("name", FIXTURE_MODELS)
def test_quantized_checkpoints(fixtures, device, dtype, name):
    folder = fixtures / "llm/models" / name
    expected = load_file(folder / "expected.safetensors")
    model = halfbyte.load(folder, device, dtype, activations="float")
    error = relative_error(model.logits(expected["input_ids"][0]), expected["logits"][0])
    print(f"{name} on {device} in {dtype}: relative error {error:.1e}")
    assert error < TOLERANCES[dtype]
    assert model.generate(expected["greedy_prompt"], 8) == expected["greedy_tokens"].tolist()


@pytest.mark.parametrize("name", FIXTURE_MODELS)
def test_quantized_checkpoints_with_default_options(fixtures, device, name):
    folder = fixtures / "llm/models" / name
    expected = load_file(folder / "expected.safetensors")
    model = halfbyte.load(folder, device)
    assert model.generate(expected["greedy_prompt"], 8) == expected["greedy_tokens"].tolist()


@pytest.mark.parametrize("variant", ["llama2", "llama3", "llama-biases", "mistral", "qwen2", "qwen3"])
def test_logits_match_transformers(tmp_path, variant):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    write_model(tmp_path, tiny_config(**VARIANTS[variant]))
    ids = random_ids(80)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    with torch.no_grad():
        expected = theirs(torch.tensor([ids])).logits[0].numpy()
    assert relative_error(halfbyte.load(tmp_path, "cpu").logits(ids), expected) < TOLERANCES["float32"]


def test_real_model_matches_transformers(real_model):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    messages = [{"role": "user", "content": "Wie spät ist es in 東京? Answer in one sentence, please."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ids = tokenizer(text).input_ids
    theirs = transformers.AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    with torch.no_grad():
        expected = theirs(torch.tensor([ids])).logits[0].numpy()
        reply = theirs.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)[0, len(ids) :]

    model = halfbyte.load(real_model, "cpu")
    assert model.encode(text) == ids
    error = relative_error(model.logits(ids), expected)
    print(f"relative error {error:.1e}")
    assert error < 1e-3
    assert model.chat(messages, 8) == tokenizer.decode(reply, skip_special_tokens=True)


@pytest.mark.parametrize("weights", ["int4", "int8"])
def test_real_model_answers_when_rounded(real_model, device, weights):
    model = halfbyte.load(real_model, device, weights=weights)
    assert "Paris" in model.chat([{"role": "user", "content": "What is the capital of France?"}], 16)

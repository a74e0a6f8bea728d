"""RWKV-7's arithmetic, against upstream's results and against a NumPy model."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tiny_models import on_every_device_and_dtype, relative_error
from tiny_rwkv import random_tensors, reference, write_fla, write_pth

import halfbyte

TENSORS = random_tensors()
TOKENS = np.random.default_rng(1).integers(0, 272, 16)
TOLERANCES = {"float32": 1e-5, "float16": 1e-2, "bfloat16": 5e-2}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_pth(tmp_path_factory.mktemp("rwkv") / "tiny.pth", TENSORS)


def assert_close(found, expected, device):
    """Every element in float32 on the CPU, and the norm in float16 on a GPU."""
    print(f"largest error {abs(found - expected).max():.1e}, relative {relative_error(found, expected):.1e}")
    if device == "cpu":
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
    else:
        assert relative_error(found, expected) < TOLERANCES["float16"]


@pytest.mark.parametrize("name", ["model.pth", "fla"])
def test_it_computes_what_blinkdls_code_does(fixtures, device, name):
    folder = fixtures / "rwkv7/random"
    expected = load_file(folder / "expected.safetensors")
    model = halfbyte.load(folder / name, device)
    assert_close(model.logits(expected["tokens"]), expected["logits"], device)
    state = model.prefill(expected["tokens"])
    for part in ("att_shift", "ffn_shift", "wkv"):
        assert_close(getattr(state, part), expected[part], device)
    tuned = model.load_state(folder / "state.pth")
    assert_close(model.logits(expected["tokens"][:4], tuned), expected["logits_with_state"], device)
    assert model.generate(expected["tokens"], 16, ignore_eos=True) == expected["greedy_tokens"].tolist()


@pytest.mark.parametrize("name", ["model.pth", "model.safetensors", "."])
def test_it_computes_what_rwkv_cpp_does(fixtures, device, name):
    folder = fixtures / "rwkv7/tiny-trained"
    expected = load_file(folder / "expected.safetensors")
    model = halfbyte.load(folder / name, device)
    assert_close(model.logits(expected["tokens"]), expected["logits"], device)
    assert_close(model.logits([34, 105, 110])[-1], np.fromfile(folder / "upstream-logits.f32", "<f4"), device)


@on_every_device_and_dtype
def test_every_type_agrees_with_numpy(path, device, dtype):
    model = halfbyte.load(path, device, dtype)
    assert relative_error(model.logits(TOKENS), reference(TENSORS, TOKENS)[0]) < TOLERANCES[dtype]


@pytest.mark.parametrize("state_dtype", ["float32", "float16"])
@pytest.mark.parametrize("chunk", [1, 5, 16])
def test_any_chunking_carries_on_from_a_state_that_is_not_symmetric(
    path, tmp_path, device, chunk, state_dtype
):
    wkv = np.random.default_rng(2).normal(0, 1, (2, 2, 64, 64)).astype(np.float32)
    tuned = write_pth(tmp_path / "state.pth", {f"blocks.{i}.att.time_state": wkv[i] for i in range(2)})
    model = halfbyte.load(path, device, prefill_chunk=chunk, state_dtype=state_dtype)
    start = model.load_state(tuned)
    logits = model.logits(TOKENS, start)
    pieces = model.prefill(TOKENS[7:], model.prefill(TOKENS[:7], start))
    tolerance = TOLERANCES[model.dtype if state_dtype == "float32" else state_dtype]
    expected = reference(TENSORS, TOKENS, wkv)
    for state in (model.prefill(TOKENS, start), pieces):
        found = (logits, state.att_shift, state.ffn_shift, state.wkv)
        assert max(map(relative_error, found, expected)) < tolerance
    assert relative_error(logits, reference(TENSORS, TOKENS, wkv.swapaxes(2, 3))[0]) > 0.1


def test_a_tuned_state_inside_a_checkpoint_is_where_each_sequence_starts(tmp_path, device):
    wkv = np.random.default_rng(2).normal(0, 1, (2, 2, 64, 64)).astype(np.float32)
    tensors = TENSORS | {f"blocks.{i}.att.time_state": wkv[i] for i in range(2)}
    model = halfbyte.load(write_pth(tmp_path / "tuned.pth", tensors), device)
    for _ in range(2):
        assert_close(model.logits(TOKENS), reference(TENSORS, TOKENS, wkv)[0], device)


def test_every_layout_is_the_same_model(path, tmp_path):
    used = {name: values for name, values in TENSORS.items() if name[:-1] != "blocks.0.att.v"}
    assert len(used) == len(TENSORS) - 3
    prefixed = write_fla(tmp_path / "prefixed", TENSORS)
    renamed = {("" if name == "head.weight" else "rwkv7.") + name: values for name, values in used.items()}
    save_file(renamed, prefixed / "model.safetensors")
    save_file({name: values.squeeze() for name, values in used.items()}, tmp_path / "flat.safetensors")
    others = [prefixed, tmp_path / "flat.safetensors", write_fla(tmp_path / "fla", TENSORS)]
    others.append(write_fla(tmp_path / "early", TENSORS, joined_mixes=True))

    model = halfbyte.load(path, "cpu")
    state = model.prefill([1, 2])
    for other in others:
        assert np.array_equal(halfbyte.load(other, "cpu").logits(TOKENS, state), model.logits(TOKENS, state))


@pytest.mark.parametrize(("layers", "mixed_types"), [(1, False), (2, True)])
def test_one_layer_one_head_and_mixed_types(tmp_path, device, layers, mixed_types):
    tensors = random_tensors(layers, width=64, inner=43, vocabulary=301)
    for name in [name for name in tensors if mixed_types and name.endswith(("w1", "key.weight", "k_k"))]:
        tensors[name] = tensors[name].astype(np.float16)
    model = halfbyte.load(write_pth(tmp_path / "model.pth", tensors), device)
    assert_close(model.logits(TOKENS), reference(tensors, TOKENS)[0], device)


@pytest.mark.parametrize("activations", ["float", "auto"])
@pytest.mark.parametrize(("bits", "levels"), [(8, 127), (4, 7)])
def test_weights_that_lie_on_the_grid_are_rounded_without_loss(tmp_path, device, bits, levels, activations):
    tensors = random_tensors(inner=256)
    rng = np.random.default_rng(3)
    for name, values in tensors.items():
        if values.ndim == 2 and name.endswith(".weight") and name != "emb.weight":
            codes = rng.integers(-levels, levels + 1, values.shape)
            codes[:, ::32], codes[:, 1::32] = -levels - (bits == 4), levels
            tensors[name] = (codes / (levels + 1) / 8).astype(np.float32)
    path = write_pth(tmp_path / "model.pth", tensors)
    model = halfbyte.load(path, device, weights=f"int{bits}", head=f"int{bits}", activations=activations)
    assert model.nbytes < 0.75 * halfbyte.load(path, device).nbytes
    tolerance = 5e-2 if (device, activations) == ("cpu", "auto") else TOLERANCES[model.dtype]
    assert relative_error(model.logits(TOKENS), reference(tensors, TOKENS)[0]) < tolerance

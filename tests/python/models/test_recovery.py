"""A call that fails leaves every kind of model as it was, and a dropped model leaves nothing."""

import numpy as np
import pytest
import tiny_models
import tiny_rwkv

import halfbyte
from memory import assert_no_leak, gpu_bytes, gpu_memory_left, poisoned

POISONED = 7
PROMPT = [1, 2, 3]

OPTIONS = {
    "decoder": {},
    "decoder-int4": {"weights": "int4", "kv_cache": "int4"},
    "decoder-int8": {"weights": "int8", "head": "int8", "kv_cache": "int8"},
    "rwkv": {},
    "rwkv-int8": {"weights": "int8", "head": "int8"},
}


@pytest.fixture(params=OPTIONS)
def load(request, tmp_path, device):
    """Loads a model in which the embedding of one token is NaN."""
    if request.param.startswith("rwkv"):
        tensors = tiny_rwkv.random_tensors()
        tensors["emb.weight"][POISONED, 5] = np.nan
        path = tiny_rwkv.write_pth(tmp_path / "model.pth", tensors)
    else:
        config, path = tiny_models.tiny_config(), tmp_path
        tensors = tiny_models.random_tensors(config)
        tensors["model.embed_tokens.weight"][POISONED, 5] = np.nan
        tiny_models.write_model(path, config, tensors)
    return lambda: halfbyte.load(path, device, max_context=64, batch_invariant=True, **OPTIONS[request.param])


def test_a_wrong_prompt(load):
    model = load()
    expected = model.generate(PROMPT, 3)
    for prompt in ([[]], [272], [-1], [2**40], [1] * 65, [PROMPT, []]):
        with pytest.raises(halfbyte.ArgumentError, match="prompt"):
            model.generate(prompt, 3)
    assert model.generate(PROMPT, 3) == expected


def test_an_empty_text_is_refused_though_it_would_have_a_bos_token(tmp_path):
    model = halfbyte.load(tiny_models.write_reciting_model(tmp_path, "ok"), "cpu")
    with pytest.raises(halfbyte.ArgumentError, match="prompt: expected some text"):
        model.generate(["?", ""])
    assert model.generate("<s>") == "ok"


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_end_their_call_alone(load, temperature):
    model = load()
    expected = model.generate(PROMPT, 3)
    bystander = model.stream(PROMPT, 3)
    first = next(bystander)
    for prompt in ([1, POISONED], [POISONED, 1, 2], [PROMPT, [POISONED], [POISONED]]):
        with pytest.raises(halfbyte.Error, match="logits are not finite"):
            model.generate(prompt, 3, temperature)
    assert [first, *bystander] == expected
    assert model.generate([PROMPT] * 4, 3) == [expected] * 4  # In the memory that held the NaNs.


def test_activations_that_overflow_are_an_error_with_a_way_out(tmp_path, device):
    config = tiny_models.tiny_config()
    tensors = tiny_models.random_tensors(config)
    for name in ("up", "down"):
        tensors[f"model.layers.0.mlp.{name}_proj.weight"] *= 2000
    tiny_models.write_model(tmp_path, config, tensors)
    with pytest.raises(halfbyte.Error, match="try bfloat16"):
        halfbyte.load(tmp_path, device, "float16").generate(PROMPT, 1)
    assert len(halfbyte.load(tmp_path, device, "bfloat16").generate(PROMPT, 1)) == 1


def test_loading_running_and_dropping_leaks_nothing(load, device):
    def cycle():
        model = load()
        model.generate([PROMPT, [4]], 2)
        next(model.stream(PROMPT, 9))
        with pytest.raises(halfbyte.Error):
            model.generate([POISONED], 1)

    assert_no_leak(device, cycle)


def test_the_bits_repeat_in_memory_that_starts_as_nans(load, device):
    def results():
        model = load()
        return model.generate([PROMPT, [4], [5] * 40], 4), model.logits(range(10, 47)).tobytes()

    expected = results()
    with poisoned(device):
        assert results() == expected


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_on_a_full_gpu_steps_shrink_and_requests_take_turns(load):
    def results(model):
        return model.generate([1] * 60, 3), model.logits([1] * 60).tobytes(), model.generate([PROMPT] * 50, 3)

    wanted = results(load())
    model = load()
    expected = model.generate([PROMPT] * 2, 3)[0]
    bystander = model.stream(PROMPT, 3)
    first = next(bystander)
    with gpu_memory_left(0):
        assert results(model) == wanted
    assert [first, *bystander] == expected


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_gpu_without_room_for_one_token_ends_only_that_call(load):
    expected = load().generate(PROMPT, 3)
    model = load()
    with gpu_memory_left(0):
        for call in (lambda: model.generate([PROMPT] * 2, 3), lambda: model.logits(PROMPT)):
            with pytest.raises(halfbyte.OutOfMemoryError):
                call()
    assert model.generate([PROMPT] * 50, 3) == [expected] * 50


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_model_that_does_not_fit_the_gpu_leaves_nothing_there(load):
    with gpu_memory_left(150_000):  # Enough for some of its matrices.
        before = gpu_bytes()
        with pytest.raises(halfbyte.OutOfMemoryError, match="out of GPU memory"):
            load()
        assert gpu_bytes() == before
    assert len(load().generate(PROMPT, 3, ignore_eos=True)) == 3

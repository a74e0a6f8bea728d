"""Quantized checkpoints as Transformers models."""

import copy
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import halfbyte
import packers

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from tiny_models import TOLERANCES, on_every_device_and_dtype, write_tokenizer  # noqa: E402
from twin_models import dense_model, error, logits, scale_activations, token_ids, write_twins  # noqa: E402

from halfbyte.torch import Experts, Linear  # noqa: E402
from halfbyte.transformers import load  # noqa: E402

EXACT = TOLERANCES["float32"]
IDS = token_ids(2, 9)


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def reconfigure(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


@on_every_device_and_dtype
@pytest.mark.parametrize(
    "name", ["llama-awq-gemm", "llama-gptq-dynamic", "qwen2-gptq-actorder", "qwen3-ct-w4a16"]
)
def test_upstream_checkpoints_give_their_logits(fixtures, device, dtype, name):
    folder = fixtures / "llm/models" / name
    expected = {key: torch.from_numpy(x) for key, x in load_file(folder / "expected.safetensors").items()}
    model = load(folder, device=device, dtype=dtype, activations="float")
    assert error(logits(model, expected["input_ids"].long()), expected["logits"]) < TOLERANCES[dtype]
    tokens = model.generate(expected["greedy_prompt"].long().to(device), max_new_tokens=8, do_sample=False)
    assert tokens[:, 8:].tolist() == expected["greedy_tokens"].tolist()


@pytest.mark.parametrize(
    ("model_type", "pack"),
    [
        ("llama", packers.awq),
        ("phi3", packers.compressed),
        ("gpt2", packers.gptq),
        ("gpt_neox", packers.gptq),
        ("falcon", packers.awq),
        ("mixtral", packers.gptq),
        ("qwen3_moe", packers.compressed),
    ],
)
def test_any_architecture_loads_and_saves_as_it_came(tmp_path, model_type, pack):
    folder, dense = write_twins(tmp_path, dense_model(model_type), pack)
    model = load(folder, activations="float")
    assert type(model) is type(dense)
    assert sum(isinstance(module, Linear | Experts) for module in model.modules()) >= 8
    assert error(logits(model, IDS), logits(dense, IDS)) < EXACT

    model.save_pretrained(tmp_path / "saved")
    before, after = (load_file(path / "model.safetensors") for path in (folder, tmp_path / "saved"))
    np.testing.assert_equal(after, before)
    assert torch.equal(logits(load(tmp_path / "saved", activations="float"), IDS), logits(model, IDS))


def test_other_classes_of_model(tmp_path):
    seq2seq = transformers.AutoModelForSeq2SeqLM
    folder, dense = write_twins(tmp_path / "t5", dense_model("t5", seq2seq))
    found, expected = (
        logits(model, IDS, decoder_input_ids=IDS) for model in (load(folder, activations="float"), dense)
    )
    assert error(found, expected) < EXACT

    folder, dense = write_twins(tmp_path / "llama", dense_model(), pattern="proj|lm_head")
    base = load(folder, transformers.AutoModel, activations="float")
    assert error(base(IDS).last_hidden_state.detach(), dense.model(IDS).last_hidden_state.detach()) < EXACT


def test_an_architecture_that_transformers_lacks(tmp_path):
    folder, dense = write_twins(tmp_path, dense_model())
    for names in (None, ["LLaMAForCausalLM"]):
        reconfigure(folder, lambda config, names=names: config.update(architectures=names))
        assert type(load(folder)) is type(dense)
    for name in ("LlamaForRewards", "WhisperModel", "pipeline"):
        reconfigure(folder, lambda config, name=name: config.update(architectures=[name]))
        with pytest.raises(halfbyte.UnsupportedError, match=f"architectures: .* no '{name}' .* model_class"):
            load(folder)
    assert type(load(folder, transformers.AutoModelForCausalLM)) is type(dense)


def test_a_quantized_layer_whose_weights_the_model_uses_is_refused(tmp_path):
    folder, _ = write_twins(tmp_path, dense_model("mamba"), pattern="dt_proj")
    with pytest.raises(
        halfbyte.UnsupportedError, match="dt_proj: the model uses this layer's weights itself"
    ):
        load(folder)


def test_names_that_transformers_changes_while_loading(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = dense_model().config.to_dict()
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=0)
    folder, dense = write_twins(tmp_path, transformers.LlavaForConditionalGeneration(config))
    assert "language_model.model.layers.0.mlp.up_proj.qweight" in load_file(folder / "model.safetensors")
    model = load(folder, transformers.AutoModelForImageTextToText, activations="float")
    assert isinstance(model.model.language_model.layers[0].mlp.up_proj, Linear)
    assert error(logits(model, IDS), logits(dense, IDS)) < EXACT


def test_a_config_inside_the_text_config(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = dense_model(num_hidden_layers=1).config.to_dict()
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=0)
    folder, dense = write_twins(tmp_path, transformers.LlavaForConditionalGeneration(config))
    reconfigure(folder, lambda c: c["text_config"].update(quantization_config=c.pop("quantization_config")))
    load(folder).save_pretrained(tmp_path / "saved")
    for path in (folder, tmp_path / "saved"):
        assert error(logits(load(path, activations="float"), IDS), logits(dense, IDS)) < EXACT


@pytest.mark.parametrize(
    ("model_type", "act", "down"), [("starcoder2", "act", "c_proj"), ("bloom", "gelu_impl", "dense_4h_to_h")]
)
def test_awq_activation_scales_are_applied_and_saved(tmp_path, device, model_type, act, down):
    folder, dense = write_twins(tmp_path, dense_model(model_type, num_hidden_layers=1), packers.awq)
    scale_activations(folder, dense, act, down)
    dtype = "float32" if device == "cpu" else "float16"
    model = load(folder, device=device, dtype=dtype, activations="float")
    assert error(logits(model, IDS), logits(dense, IDS)) < TOLERANCES[dtype]
    model.save_pretrained(tmp_path / "saved")
    before, after = (load_file(path / "model.safetensors") for path in (folder, tmp_path / "saved"))
    (name,) = (name for name in before if name.endswith(f"{act}.scales"))
    np.testing.assert_array_equal(after[name], before[name], strict=True)


@pytest.mark.parametrize(
    ("module", "scales", "kind", "message"),
    [
        ("gelu", np.ones(192), halfbyte.UnsupportedError, "no activation of this name"),
        ("act_fn", np.ones(7), halfbyte.CheckpointError, "each input of the next layer, found 7"),
        ("act_fn", np.zeros(192), halfbyte.CheckpointError, "other than 0"),
    ],
)
def test_activation_scales_that_do_not_fit(tmp_path, module, scales, kind, message):
    folder, _ = write_twins(tmp_path, dense_model(num_hidden_layers=1), packers.awq)
    rewrite(folder, lambda tensors: tensors.update({f"model.layers.0.mlp.{module}.scales": scales}))
    with pytest.raises(kind, match=f"{module}.scales: .*{message}"):
        load(folder)


def w8a8(layer):
    tensors = {"weight": (layer.codes - 128).astype(np.int8), "weight_scale": layer.scales}
    groups = {"W8A8": ["Linear"]}
    return tensors, {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": groups}


def test_a_w8a8_checkpoint(tmp_path):
    folder, dense = write_twins(tmp_path, dense_model(), w8a8, bits=8, group_size=-1, symmetric=True)
    assert error(logits(load(folder, activations="float"), IDS), logits(dense, IDS)) < EXACT
    model = load(folder)
    found = logits(model, IDS)
    assert 10 * EXACT < error(found, logits(dense, IDS)) < 5e-2
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load(tmp_path / "saved"), IDS), found)


def test_a_quantized_head_is_not_tied(tmp_path):
    folder, dense = write_twins(tmp_path, dense_model(), pattern="proj|lm_head")
    reconfigure(folder, lambda config: config.update(tie_word_embeddings=True))
    model = load(folder, activations="float")
    model.tie_weights()
    assert error(logits(model, IDS), logits(dense, IDS)) < EXACT


def test_an_early_gptq_folder(tmp_path):
    folder, dense = write_twins(tmp_path, dense_model(), shuffled=True)
    side_file = folder / "quantize_config.json"
    reconfigure(folder, lambda config: side_file.write_text(json.dumps(config.pop("quantization_config"))))
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    load(folder).save_pretrained(tmp_path / "saved")
    assert error(logits(load(tmp_path / "saved", activations="float"), IDS), logits(dense, IDS)) < EXACT


def test_a_hub_id(tmp_path, monkeypatch):
    """From the Hub's cache, with the Hub itself forbidden."""
    from huggingface_hub import constants

    folder, dense = write_twins(tmp_path, dense_model())
    repository, commit = tmp_path / "hub/models--someone--tiny", "0" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/quantized").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model = load("someone/tiny", revision="quantized", activations="float")
    assert error(logits(model, IDS), logits(dense, IDS)) < EXACT

    # An interrupted update has moved the branch to a snapshot without weights.
    (newer := repository / "snapshots" / ("1" * 40)).mkdir()
    shutil.copy(folder / "config.json", newer)
    (repository / "refs/quantized").write_text(newer.name)
    with pytest.warns(halfbyte.CheckpointWarning, match="using the cached commit 0000"):
        model = load("someone/tiny", revision="quantized", activations="float")
    assert error(logits(model, IDS), logits(dense, IDS)) < EXACT
    (repository / "refs/quantized").write_text(commit)

    for place in (folder, repository / "snapshots" / commit):
        (place / "adapter_config.json").write_text('{"base_model_name_or_path": "someone/other"}')
    for source, revision in ((folder, None), ("someone/tiny", "quantized")):
        with pytest.raises(halfbyte.UnsupportedError, match=r"adapter_config\.json"):
            load(source, revision=revision)


def test_a_device_map_places_the_layers_and_knows_their_size(tmp_path, device):
    pytest.importorskip("accelerate")
    from transformers.integrations.accelerate import compute_module_sizes

    folder, dense = write_twins(tmp_path, dense_model())
    model = load(folder, device_map=device, dtype="float16", activations="float")
    assert {layer.device.type for layer in model.modules() if isinstance(layer, Linear)} == {device}
    assert not model.use_kernels
    assert error(logits(model, IDS), logits(dense, IDS)) < TOLERANCES["float16"]
    sizes, _ = compute_module_sizes(model, model.hf_quantizer)
    assert 192 * 128 / 2 < sizes["model.layers.0.mlp.up_proj"] < 192 * 128

    places = {"model.embed_tokens": device, "model.layers": "disk", "model.norm": device, "lm_head": device}
    with pytest.raises(halfbyte.UnsupportedError, match="cannot be offloaded"):
        load(folder, device_map={**places, "model.rotary_emb": device}, offload_folder=tmp_path / "offload")


def test_a_loaded_model_is_copied_and_compiled_whole(tmp_path):
    folder, _ = write_twins(tmp_path, dense_model(num_hidden_layers=1))
    model = load(folder)
    compiled = torch.compile(copy.deepcopy(model), fullgraph=True, backend="eager")
    assert torch.equal(logits(compiled, IDS, use_cache=False), logits(model, IDS))


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_generate_with_a_static_cache_compiles_to_one_graph(tmp_path, device, model_type):
    """On a GPU as the manual has it, with Inductor and CUDA graphs."""
    folder, _ = write_twins(tmp_path, dense_model(model_type, num_hidden_layers=1))
    model = load(folder, device=device, dtype="float16")
    config = transformers.CompileConfig(fullgraph=True, **({"backend": "eager"} if device == "cpu" else {}))
    config._compile_all_devices = True
    options = {"max_new_tokens": 5, "cache_implementation": "static", "output_logits": True}
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    found, expected = (
        model.generate(IDS.to(device), return_dict_in_generate=True, **options, **choice).logits
        for choice in ({"compile_config": config}, {"disable_compile": True})
    )
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert error(torch.stack(found), torch.stack(expected)) < TOLERANCES["float16"]


def test_lm_eval_scores_a_loaded_model(tmp_path):
    huggingface = pytest.importorskip("lm_eval.models.huggingface")
    from lm_eval.api.instance import Instance

    folder, dense = write_twins(tmp_path, dense_model(vocab_size=258, num_hidden_layers=1))
    write_tokenizer(folder, eos_token="</s>")
    requests = [Instance("loglikelihood", {}, ("The capital is", " Paris"), 0)]
    found, expected = (
        huggingface.HFLM(model, tokenizer=str(folder), batch_size=2).loglikelihood(requests)[0][0]
        for model in (load(folder, activations="float"), dense)
    )
    assert found == pytest.approx(expected, rel=EXACT)


def drop(part):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if part in name]


@pytest.mark.parametrize(
    ("model_type", "change", "message"),
    [
        ("llama", drop("layers.1.mlp.up_proj"), "no weights for 'model.layers.1.mlp.up_proj.weight'"),
        ("llama", drop("layers.1.mlp.up_proj.scales"), "layers.1.mlp.up_proj: .*scales"),
        ("llama", drop("model.norm"), "no weights for 'model.norm.weight'"),
        ("qwen2", drop("layers.0.self_attn.k_proj.bias"), "k_proj: no bias"),
        ("mixtral", drop("1.block_sparse_moe.experts.2.w3"), "each of 3 experts, found 8 in all"),
        ("llama", lambda t: t["model.layers.0.mlp.up_proj.scales"].fill(np.nan), "0.mlp.up_proj: .*finite"),
    ],
)
def test_a_layer_without_weights_is_an_error(tmp_path, model_type, change, message):
    folder, _ = write_twins(tmp_path, dense_model(model_type))
    rewrite(folder, change)
    with pytest.raises(halfbyte.CheckpointError, match=f"{folder}.*{message}"):
        load(folder)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (
            lambda c: c.update(intermediate_size=64),
            halfbyte.CheckpointError,
            r"shape \[128, 64\], as in config",
        ),
        (lambda c: c.pop("quantization_config"), halfbyte.CheckpointError, "no quantization_config"),
        (lambda c: c["quantization_config"].update(quant_method="hqq"), halfbyte.UnsupportedError, "hqq"),
    ],
)
def test_a_config_that_does_not_fit_is_an_error(tmp_path, change, kind, message):
    folder, _ = write_twins(tmp_path, dense_model())
    reconfigure(folder, change)
    with pytest.raises(kind, match=message):
        load(folder)


def test_what_cannot_be_loaded_is_refused_by_name(tmp_path):
    folder, _ = write_twins(tmp_path, dense_model(), pattern="proj|embed_tokens")
    with pytest.raises(halfbyte.UnsupportedError, match=r"embed_tokens: only linear layers .* Embedding"):
        load(folder)
    for options, message in [
        ({"subfolder": "a"}, "subfolder: "),
        ({"adapter_kwargs": {"subfolder": "a"}}, "adapter_kwargs: "),
        ({"device": "cpu", "device_map": "auto"}, "device_map: "),
        ({"activations": "fast"}, "activations: "),
        ({"tensor_parallel": True}, "init_process_group"),
    ]:
        with pytest.raises(halfbyte.ArgumentError, match=message):
            load(folder, **options)
    with pytest.raises(halfbyte.ArgumentError, match="is not quantized"):
        load(tmp_path / "dense")

"""`nunchaku_lite` folders of several architectures, against the stock models with the same weights."""

import json
import pickle
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import save_file

from accuracy import relative_error
from halfbyte import ArgumentError, CheckpointError, UnsupportedError
from svdq_layers import BF16, random_modulation, random_plain, stored, usable_route

torch = pytest.importorskip("torch")
diffusers = pytest.importorskip("diffusers")

import flux_models  # noqa: E402
from diffusers.quantizers import auto  # noqa: E402
from image_models import (  # noqa: E402
    SANA,
    random_inputs,
    random_lora,
    random_state,
    stock_model,
    under,
    with_new_names,
)

from halfbyte.diffusers import SvdqTransformer, load_transformer, register  # noqa: E402

FLUX = "FluxTransformer2DModel"
TO_Q = "transformer_blocks.0.attn.to_q"
WEIGHTS = "diffusion_pytorch_model.safetensors"


def z_image_output(model):
    inputs = random_inputs(model, x=(1, 4, 1, 4, 6), cap_feats=(1, 3, 24))
    with torch.no_grad():
        images = model(
            list(inputs["x"]), torch.tensor([0.5], device=model.device), list(inputs["cap_feats"])
        )[0]
    return images[0].float().cpu().numpy()


MODELS = {
    FLUX: (flux_models.CONFIG | {"num_attention_heads": 1}, flux_models.output),
    "SanaTransformer2DModel": (
        SANA.config | {"num_attention_heads": 4, "cross_attention_head_dim": 64, "cross_attention_dim": 128},
        lambda model: SANA.output(model, 1),
    ),
    "ZImageTransformer2DModel": (
        {"in_channels": 4, "dim": 384, "n_layers": 1, "n_refiner_layers": 0, "n_heads": 3, "n_kv_heads": 3}
        | {"cap_feat_dim": 24, "axes_lens": [64, 8, 8]},
        z_image_output,
    ),
}


@cache
def checkpoint(name, kind="int4", rank=16):
    """The config, the tensors, and the stock model's state. The linear layers of the blocks are quantized."""
    config = MODELS[name][0]
    dense = random_state(getattr(diffusers, name), config)
    dense |= {key: np.ones(value.shape, BF16) for key, value in dense.items() if key.endswith("pad_token")}
    tensors, w4a4, w4a16 = dict(dense), [], []
    for key in [
        key for key, value in dense.items() if key.endswith(".weight") and value.ndim == 2 and ".0." in key
    ]:
        if not key.startswith(("layers", "transformer_blocks", "single")):
            continue
        module, shape = key.removesuffix(".weight"), tensors.pop(key).shape
        if "norm" in key or "modulation" in key:
            layer, dense[key] = random_modulation(*shape, seed=len(tensors))
            bias = layer["bias"]
            w4a16.append(module)
        else:
            plain = random_plain(*shape, rank, kind, seed=len(tensors))
            layer, dense[key], bias = with_new_names(stored(plain)), plain.weight(), plain.bias
            del layer["smooth_factor_orig"]
            if kind == "nvfp4":
                layer |= {"wtscale": np.full(1, 0.5, BF16), "wcscales": np.full(shape[0], 2, BF16)}
            if not rank:
                layer |= {
                    "proj_down": np.empty((shape[1], 0), BF16),
                    "proj_up": np.empty((shape[0], 0), BF16),
                }
            w4a4.append(module)
        if f"{module}.bias" in dense:
            dense[f"{module}.bias"] = bias
        else:
            del layer["bias"]
        tensors |= under(module, layer)
    method = {"quant_method": "nunchaku_lite", "compute_dtype": "bfloat16"}
    size = 64 if kind == "int4" else 16
    method["svdq_w4a4"] = {"precision": kind, "group_size": size, "rank": rank, "targets": w4a4}
    if w4a16:
        method["awq_w4a16"] = {"precision": "int4", "group_size": 64, "targets": w4a16}
    return {"_class_name": name, **config, "quantization_config": method}, tensors, dense


def write(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    return folder


def stock(name, *options):
    return stock_model(getattr(diffusers, name), MODELS[name][0], checkpoint(name, *options)[2])


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "transformer", *checkpoint(FLUX)[:2])


@pytest.fixture
def registered(monkeypatch):
    """With "float" activations, for this test alone."""
    for table in (auto.AUTO_QUANTIZER_MAPPING, auto.AUTO_QUANTIZATION_CONFIG_MAPPING):
        monkeypatch.setitem(table, "nunchaku_lite", table["nunchaku_lite"])
    register("float")


@pytest.fixture(params=["load_transformer", "from_pretrained"])
def load(request, registered):
    def load(folder, device="cpu", dtype=None):
        if request.param == "load_transformer":
            return load_transformer(folder, device, "float", dtype=dtype)
        return diffusers.AutoModel.from_pretrained(str(folder), device_map=device, torch_dtype=dtype)

    return load


@pytest.mark.parametrize(
    "options", [*((name,) for name in MODELS), (FLUX, "nvfp4"), (FLUX, "int4", 0)], ids=str
)
def test_it_is_the_stock_model_with_the_same_weights(tmp_path, load, options):
    model, twin = load(write(tmp_path, *checkpoint(*options)[:2]), dtype=torch.float32), stock(*options)
    output = MODELS[options[0]][1]
    assert isinstance(model, SvdqTransformer)
    assert isinstance(model, type(twin))
    assert relative_error(output(model), output(twin)) < 1e-4
    assert model.state_dict().keys() == checkpoint(*options)[1].keys()
    torch.testing.assert_close(model.dequantize(), dict(twin.state_dict()), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", MODELS)
def test_on_each_device(tmp_path, load, device, name):
    model, output = load(write(tmp_path, *checkpoint(name)[:2]), device), MODELS[name][1]
    assert (model.dtype, model.device.type) == (torch.bfloat16, device)
    assert relative_error(output(model), output(stock(name))) < 2e-2


def test_a_whole_pipeline(tmp_path, folder, registered, device):
    flux_models.pipeline_of(None).save_pretrained(tmp_path)
    index = json.loads((tmp_path / "model_index.json").read_text()) | {"transformer": ["diffusers", FLUX]}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    register()
    absent = dict.fromkeys(("vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"))
    model = diffusers.FluxPipeline.from_pretrained(tmp_path, **absent).to(device).transformer
    assert model.get_submodule(TO_Q).layer.activations == usable_route(device, "auto")
    np.testing.assert_array_equal(*map(flux_models.output, (model, load_transformer(tmp_path, device))))


def test_shards_and_pickles(folder, load):
    expected, tensors = flux_models.output(load(folder)), checkpoint(FLUX)[1]
    (folder / WEIGHTS).unlink()
    shards = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard)
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    np.testing.assert_array_equal(flux_models.output(pickle.loads(pickle.dumps(load(folder)))), expected)


def test_a_pipelines_lora(folder, load):
    pytest.importorskip("peft")
    model, twin = load(folder, dtype=torch.float32), stock(FLUX)
    lora = random_lora(twin.state_dict(), [TO_Q, "transformer_blocks.0.norm1.linear", "x_embedder"])
    lora["transformer.transformer_blocks.0.attn.norm_k.weight"] = torch.linspace(0, 3, 128)
    before = flux_models.output(model)
    for each in (model, twin):
        flux_models.pipeline_of(each).load_lora_weights(lora)
    found, expected = (flux_models.output(each.requires_grad_(False)) for each in (model, twin))
    assert relative_error(found, expected) < 1e-4 < 0.1 < relative_error(found, before)


@pytest.mark.parametrize(
    ("section", "change", "error", "message"),
    [
        (None, {"rotation": "hadamard"}, UnsupportedError, "rotations"),
        (None, {"compute_dtype": "int8"}, UnsupportedError, "compute_dtype int8"),
        ("svdq_w4a4", {"act_unsigned": True}, UnsupportedError, "'act_unsigned' is not supported"),
        ("svdq_w4a4", {"precision": "nf4"}, CheckpointError, "precision 'nf4'"),
        ("svdq_w4a4", {"precision": "nvfp4", "group_size": 16}, CheckpointError, "found tensors of int4"),
        ("svdq_w4a4", {"rank": 32}, CheckpointError, "expected rank 32"),
        ("svdq_w4a4", {"targets": ["pos_embed"]}, CheckpointError, "'pos_embed' is no linear layer"),
        ("svdq_w4a4", {"targets": [TO_Q, TO_Q]}, CheckpointError, "listed twice"),
        ("svdq_w4a4", {"targets": [TO_Q]}, CheckpointError, "no tensor .*to_k.weight"),
        ("awq_w4a16", {"group_size": 128}, UnsupportedError, "groups of 128"),
        ("tensors", {f"{TO_Q}.bias": None}, CheckpointError, "no tensor .*to_q.bias"),
        ("tensors", {f"{TO_Q}.smooth_factor": None}, CheckpointError, "no tensor .*to_q.smooth"),
        ("tensors", {f"{TO_Q}.shift": np.ones(1, BF16)}, CheckpointError, "no place for .*to_q.shift"),
    ],
)
def test_what_has_another_meaning_is_refused(tmp_path, load, section, change, error, message):
    config, tensors = json.loads(json.dumps(checkpoint(FLUX)[0])), dict(checkpoint(FLUX)[1])
    method = config["quantization_config"]
    {None: method, "tensors": tensors, **method}[section].update(change)
    with pytest.raises(error, match=message):
        load(write(tmp_path, config, {name: each for name, each in tensors.items() if each is not None}))


def test_other_folders_and_arguments(tmp_path, folder, registered):
    config, tensors, _ = checkpoint(FLUX)
    for change, message in [
        ({"_class_name": "FluxPipeline"}, "has no model 'FluxPipeline'"),
        ({"quantization_config": {"quant_method": "torchao"}}, "quant_method 'torchao'"),
    ]:
        with pytest.raises(UnsupportedError, match=message):
            load_transformer(write(tmp_path / "other", config | change, tensors))
    with pytest.raises(UnsupportedError, match="device_map: only one CPU or GPU"):
        diffusers.AutoModel.from_pretrained(str(folder), device_map={"": "cpu", "proj_out": "disk"})
    with pytest.raises(ArgumentError, match="activations"):
        register("int3")

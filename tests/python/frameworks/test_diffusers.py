"""Nunchaku's FLUX.1 files through diffusers."""

import copy
import json
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from accuracy import relative_error
from halfbyte import ArgumentError, CheckpointError, Error, UnsupportedError
from halfbyte._formats.tensors import read_metadata
from halfbyte.bench._image_step import StepCase
from halfbyte.bench._own import Target, time_step
from svdq_layers import usable_route

torch = pytest.importorskip("torch")
pytest.importorskip("diffusers")

from flux_models import (  # noqa: E402
    CONFIG,
    DOUBLE,
    SINGLE,
    model_inputs,
    output,
    pipeline_of,
    random_checkpoint,
    stock_model,
    write_checkpoint,
)

from halfbyte.diffusers import load_transformer  # noqa: E402
from halfbyte.torch import SvdqLinear  # noqa: E402

TENSORS, DENSE = random_checkpoint("int4")


@pytest.fixture
def path(tmp_path):
    return write_checkpoint(tmp_path / "flux.safetensors", TENSORS)


@pytest.mark.parametrize("kind", ["int4", "nvfp4"])
@pytest.mark.parametrize("batch", [1, 2])
def test_it_is_the_stock_model_with_the_same_weights(tmp_path, kind, batch):
    tensors, dense = random_checkpoint(kind)
    model = load_transformer(write_checkpoint(tmp_path / "flux", tensors), "cpu", "float", dtype="float32")
    assert relative_error(output(model, batch), output(stock_model(dense), batch)) < 1e-4


@pytest.mark.parametrize("route", ["auto", "float", "fp8", "int4"])
@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_routes(path, device, route, dtype):
    tolerance = {"float": 2e-2, "int4": 0.2}.get(usable_route(device, route), 5e-2)
    model = load_transformer(path, device, route, dtype=dtype)
    assert (model.dtype, model.device.type) == (dtype or torch.bfloat16, device)
    assert relative_error(output(model), output(stock_model(DENSE))) < tolerance


def test_an_attention_mask_is_applied_and_other_options_are_refused(path):
    model = load_transformer(path, "cpu", "float", dtype="float32")
    options = {"joint_attention_kwargs": {"attention_mask": torch.arange(9)[None, None, None] % 2 == 0}}
    assert relative_error(output(model, **options), output(stock_model(DENSE), **options)) < 1e-4
    with pytest.raises(UnsupportedError, match="ip_adapter_masks"):
        output(model, joint_attention_kwargs={"ip_adapter_masks": None})


@pytest.mark.parametrize("batch", [1, 2])
def test_controlnet_residuals_are_added_between_the_blocks(path, batch):
    ours, stock = load_transformer(path, "cpu", "float", dtype="float32"), stock_model(DENSE)
    samples = torch.randn(3, batch, 6, 256, generator=torch.Generator().manual_seed(2))
    options = {"controlnet_block_samples": [samples[0]], "controlnet_single_block_samples": list(samples[1:])}
    for model in (ours, stock):
        model.single_transformer_blocks.append(model.single_transformer_blocks[0])
    expected = output(stock, batch, **options)
    assert relative_error(output(ours, batch, **options), expected) < 1e-4
    assert relative_error(output(ours, batch), output(stock, batch)) < 1e-4
    assert relative_error(output(ours, batch), expected) > 0.1


def test_a_stock_pipeline(path):
    def latents(transformer):
        inputs = model_inputs(transformer)
        return (
            pipeline_of(transformer)
            .to("cpu")(
                prompt_embeds=inputs["encoder_hidden_states"],
                pooled_prompt_embeds=inputs["pooled_projections"],
                height=32,
                width=48,
                num_inference_steps=2,
                generator=torch.Generator().manual_seed(0),
                output_type="latent",
            )
            .images.numpy()
        )

    model = load_transformer(path, "cpu", "float", dtype="float32")
    assert relative_error(latents(model), latents(stock_model(DENSE))) < 1e-4


def test_it_is_a_module_like_any_other(path, device):
    model = load_transformer(path, "cpu", "float")
    assert model.state_dict().keys() == TENSORS.keys()
    assert model.nbytes < 0.6 * sum(2 * value.size for value in DENSE.values())
    moved = copy.deepcopy(model).to(device)
    assert relative_error(output(moved), output(model)) < 2e-2
    compiled = torch.compile(moved, fullgraph=True, backend="eager")
    np.testing.assert_array_equal(output(compiled), output(moved))
    for name, value in model.dequantize().items():
        assert relative_error(value.numpy(), DENSE[name]) < 1e-6, name


def test_the_older_folder(tmp_path, path):
    with pytest.raises(CheckpointError, match="name the checkpoint's file, not its folder"):
        load_transformer(tmp_path)
    for name, blocks in (("transformer_blocks", True), ("unquantized_layers", False)):
        part = {key: tensor for key, tensor in TENSORS.items() if ("blocks" in key) == blocks}
        save_file(part, tmp_path / f"{name}.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    np.testing.assert_array_equal(*(output(load_transformer(source, "cpu")) for source in (tmp_path, path)))


@pytest.mark.parametrize(
    ("header", "error", "message"),
    [
        ({"model_class": "NunchakuSDXLUNet2DConditionModel"}, UnsupportedError, "NunchakuSDXLUNet2D"),
        ({"config": {"_class_name": "ZImageTransformer2DModel"}}, UnsupportedError, "ZImage.*nunchaku_lite"),
        ({"config": CONFIG | {"attention_head_dim": 64}}, UnsupportedError, "heads of 64"),
        ({"config": CONFIG | {"num_layers": 2}}, CheckpointError, "num_layers is 2, but the file has 1"),
        ({"config": CONFIG | {"in_channels": "16"}}, CheckpointError, "in_channels: expected"),
        (
            {"config": CONFIG | {"in_channels": 8}},
            CheckpointError,
            r"x_embedder.weight: expected .*\[256, 8\]",
        ),
        ({"config": CONFIG | {"axes_dims_rope": [64]}}, CheckpointError, "axes_dims_rope: expected"),
        ({"config": CONFIG | {"in_channels": 16385}}, CheckpointError, "in_channels: expected 1 to 16384"),
        ({"config": []}, CheckpointError, "config: expected a JSON object"),
    ],
)
def test_other_headers_are_refused(tmp_path, header, error, message):
    with pytest.raises(error, match=message):
        load_transformer(write_checkpoint(tmp_path / "flux", TENSORS, **header))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({SINGLE + "mlp_fc2.qweight": None}, f"no tensor '{SINGLE}mlp_fc2.qweight'"),
        ({DOUBLE + "out_proj.smooth": None}, f"no tensor '{DOUBLE}out_proj.smooth'"),
        ({DOUBLE + "norm_k.weight": None}, f"no tensor '{DOUBLE}norm_k.weight'"),
        (
            {DOUBLE + "out_proj.lora_up": None},
            f"{DOUBLE}out_proj: lora_up or proj_up: this tensor is missing",
        ),
        ({DOUBLE + "out_proj.extra": np.ones(1, np.float32)}, f"no place for '{DOUBLE}out_proj.extra'"),
        ({"proj_out.bias": np.full(16, np.nan, np.float32)}, "proj_out.bias: expected finite"),
    ],
)
def test_damage(tmp_path, change, message):
    tensors = {name: tensor for name, tensor in (TENSORS | change).items() if tensor is not None}
    with pytest.raises(CheckpointError, match=f"flux: .*{message}"):
        load_transformer(write_checkpoint(tmp_path / "flux", tensors))


def test_other_files_and_arguments(tmp_path, path):
    save_file(DENSE, tmp_path / "dense")
    with pytest.raises(CheckpointError, match="not a Nunchaku checkpoint"):
        load_transformer(tmp_path / "dense")
    with pytest.raises(CheckpointError, match="no such file"):
        load_transformer(tmp_path / "absent")
    with pytest.raises(ArgumentError, match="revision: only a file on the Hub"):
        load_transformer(path, revision="main")
    with pytest.raises(UnsupportedError, match="keep the file"):
        load_transformer(path).save_pretrained(tmp_path / "out")


@pytest.mark.parametrize(
    ("route", "expected", "tolerance"),
    [("float", "y_unquant", 2e-2), ("fp8", "y_unquant", 5e-2), ("int4", "y_quant", 5e-2)],
)
def test_upstream_model(fixtures, device, route, expected, tolerance):
    from safetensors.torch import load_file as load_torch

    usable_route(device, route)
    model = load_transformer(fixtures / "svdquant/flux_tiny.safetensors", device, route)
    given = load_torch(fixtures / "svdquant/flux_tiny_io.safetensors", device)
    y = model(**{key[6:]: value for key, value in given.items() if key.startswith("input.")}).sample
    assert relative_error(y.float().cpu().numpy(), given[f"expect.{expected}"].cpu().numpy()) < tolerance


def test_upstream_weights(fixtures):
    found = load_transformer(fixtures / "svdquant/flux_tiny.safetensors", "cpu").dequantize()
    expected = load_file(fixtures / "svdquant/flux_tiny_dequant.safetensors")
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert relative_error(found[name].numpy(), value) < 1e-6, name


SMALL_STEP = StepCase(
    "small", 32, text_tokens=3, heads=1, double_blocks=2, single_blocks=3, activations="float"
)


def test_the_benchmark(device):
    record = time_step(Target(device, 200_000), SMALL_STEP)
    assert record["value"] > 0
    assert 0 < record["error"] < 2e-2


def test_the_benchmark_notices_a_wrong_model(monkeypatch):
    mlp = SvdqLinear.mlp
    monkeypatch.setattr(
        SvdqLinear,
        "mlp",
        lambda layer, x, second, norm, stage: mlp(
            layer, x, second, norm=norm, stage=stage._replace(gate=0.8 * stage.gate)
        ),
    )
    with pytest.raises(Error, match="wrong result"):
        time_step(Target("cpu", 0), SMALL_STEP)


def test_the_benchmark_is_skipped_without_diffusers(monkeypatch):
    monkeypatch.delattr("halfbyte.bench._flux_models", raising=False)
    monkeypatch.delitem(sys.modules, "halfbyte.bench._flux_models", raising=False)
    monkeypatch.setitem(sys.modules, "diffusers", None)
    assert time_step(Target("cpu", 0), SMALL_STEP) == {"skipped": "diffusers is not installed"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "quarot"}, "the method quarot"),
        ({"rotation": "hadamard"}, "rotations"),
        ({"weight": {"dtype": "int4", "hadamard": True}}, "rotations"),
        ({"weight": {"dtype": "nf4"}}, "weight: nf4"),
        ({"weight": {"dtype": "fp4_e2m1_all", "group_size": 16}}, "weight: fp4_e2m1_all"),
        ({"activation": {"dtype": "int4", "group_size": 128}}, "activation: int4 in groups of 128"),
    ],
)
def test_a_header_that_gives_the_tensors_another_meaning(path, tmp_path, change, message):
    header = read_metadata(path) | {"quantization_config": json.dumps(change)}
    save_file(load_file(path), tmp_path / "changed", header)
    with pytest.raises(UnsupportedError, match=f"quantization_config: {message}"):
        load_transformer(tmp_path / "changed", "cpu")

"""A dense FLUX.1 transformer, written as a Nunchaku file."""

import json

import pytest
from safetensors import safe_open

from accuracy import relative_error
from halfbyte import ArgumentError, UnsupportedError
from svdq_layers import SHIFT, vector

torch = pytest.importorskip("torch")
diffusers = pytest.importorskip("diffusers")

from flux_models import SINGLE, WIDTH, output, random_checkpoint, stock_model  # noqa: E402

from halfbyte.diffusers import load_transformer, quantize_transformer  # noqa: E402
from halfbyte.diffusers._samples import collect_inputs  # noqa: E402

DENSE = random_checkpoint("int4")[1]


def test_the_file_holds_the_model(tmp_path):
    calls = []
    quantize_transformer(stock_model(DENSE), tmp_path / "flux", rank=16, progress=lambda *n: calls.append(n))
    assert calls == [(done, 15) for done in range(16)]
    for name, value in load_transformer(tmp_path / "flux", "cpu").dequantize().items():
        rounded_to_4_bits = value.ndim == 2 and "blocks" in name
        assert relative_error(value.numpy(), DENSE[name]) < (0.15 if rounded_to_4_bits else 1e-2), name


def test_each_layer_is_smoothed_by_its_own_inputs(tmp_path):
    model, seen = stock_model(DENSE), []
    quantize_transformer(model, tmp_path / "flux", lambda: output(model), rank=16, smoothing=1)
    assert not any(module._forward_pre_hooks for module in model.modules())
    model.single_transformer_blocks[0].proj_out.register_forward_pre_hook(lambda _, x: seen.append(x[0][0]))
    output(model)

    state = load_transformer(tmp_path / "flux", "cpu").state_dict()
    for name, inputs in (("out_proj", seen[0][:, :WIDTH]), ("mlp_fc2", seen[0][:, WIDTH:] + SHIFT)):
        peaks = inputs.abs().amax(0)
        expected = vector((peaks / peaks.log().mean().exp()).numpy())
        assert relative_error(state[f"{SINGLE}{name}.smooth"].float().numpy(), expected) < 4e-3


def test_the_file_has_the_form_of_the_converters(fixtures, tmp_path):
    def form(path):
        with safe_open(path, "np") as file:
            parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {
                name: (part.get_dtype(), part.get_shape()) for name, part in parts.items()
            }, file.metadata()

    tensors, header = form(fixtures / "svdquant/flux_tiny.safetensors")
    model = diffusers.FluxTransformer2DModel.from_config(json.loads(header["config"]))
    quantize_transformer(model, tmp_path / "flux")
    own_tensors, own_header = form(tmp_path / "flux")
    assert own_tensors == tensors
    assert own_header["model_class"] == header["model_class"]
    assert json.loads(own_header["quantization_config"]) == json.loads(header["quantization_config"])


def test_samples_come_evenly_from_all_calls():
    model = torch.nn.Sequential(torch.nn.Identity())
    numbers = torch.arange(4000.0).view(4, 2, 500, 1)
    rows = collect_inputs(model, ["0"], lambda: [model(x) for x in numbers], 200)["0"]
    assert len(rows.unique()) == len(rows) == 200
    assert rows.histc(4, 0, 4000).min() > 30


def test_force_replaces_only_an_earlier_result(tmp_path):
    model = stock_model(DENSE)
    model.save_pretrained(tmp_path)
    (weights,) = tmp_path.glob("*.safetensors")
    with pytest.raises(ArgumentError, match="is no result of quantize_transformer"):
        quantize_transformer(model, weights, force=True)
    for rank in (32, 16):
        quantize_transformer(model, tmp_path / "flux", rank=rank, force=True)
    assert json.loads(safe_open(tmp_path / "flux", "np").metadata()["quantization_config"])["rank"] == 16


def test_a_failure_leaves_nothing(tmp_path):
    model, path = stock_model(DENSE), tmp_path / "flux"
    with pytest.raises(ArgumentError, match="calibrate: expected it to run this transformer"):
        quantize_transformer(model, path, lambda: None)
    with pytest.raises(UnsupportedError, match="a Linear cannot be quantized"):
        quantize_transformer(torch.nn.Linear(1, 1), path)
    assert not any(tmp_path.iterdir())

    path.write_text("mine")
    with pytest.raises(ArgumentError, match="exists"):
        quantize_transformer(model, path)
    model.proj_out = torch.nn.Sequential(model.proj_out)
    with pytest.raises(ArgumentError, match="expected the stock layers, found a difference in proj_out"):
        quantize_transformer(model, path, force=True)
    assert path.read_text() == "mine"

"""FP8 and FP4 checkpoints that Transformers and compressed-tensors write, against those libraries."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from tiny_models import TOLERANCES, expected_logits, random_ids, relative_error

import halfbyte
from float_layers import CONFIG, random_layer, write_float_model
from halfbyte._formats import Checkpoint

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402

import halfbyte.torch  # noqa: E402
import halfbyte.transformers  # noqa: E402
from halfbyte.torch._linear import Shard  # noqa: E402

WRITERS = ["float", "ue8m0", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "NVFP4A16", "MXFP4"]


def dense_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2, "vocab_size": 300}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.06
    )
    return transformers.LlamaForCausalLM(config).eval()


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def write_with_transformers(folder, scale_fmt):
    """Returns the weights of the projections. Its quantizer wants a GPU, but its operations do not."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    model, config = dense_model(), transformers.FineGrainedFP8Config(scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)
    state, weights = model.state_dict(), {}
    for name, module in projections(model).items():
        stored = Fp8Quantize(quantizer).convert({f"{name}.weight": module.weight.detach()})
        weights[name] = Fp8Dequantize(quantizer)._dequantize_one(*stored.values(), torch.float32)
        state.update(stored)
    model.config.quantization_config = config
    model.config.save_pretrained(folder)
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    return weights


def write_with_compressed_tensors(folder, preset):
    """Returns the weights of the projections, as it rounds them in float32."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization import utils

    model, weights = dense_model(), {}
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, module in projections(model).items():
        scheme, weight = module.quantization_scheme.weights, module.weight.detach()
        rows, columns = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
        blocks = weight.view(rows, len(weight) // rows, columns, -1)
        shared = None
        if hasattr(module, "weight_global_scale"):
            shared = module.weight_global_scale.data = utils.generate_gparam(weight.min(), weight.max())
        scale, _ = utils.calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme, shared)
        module.weight_scale.data = scale.reshape(module.weight_scale.shape)
        for key, parameter in module.named_parameters():
            if key.startswith("input_") and key.endswith("scale"):
                parameter.data.fill_(0.5)
        weights[name] = quantization.fake_quantize(
            weight, module.weight_scale.data, None, scheme, global_scale=shared
        )
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.config.save_pretrained(folder)
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    compressor.update_config(folder)
    return weights


@pytest.fixture(scope="module", params=WRITERS)
def written(request, tmp_path_factory):
    """The folder, its projections' weights, some tokens, and Transformers' float32 logits for them."""
    folder = tmp_path_factory.mktemp("float")
    write = write_with_transformers if request.param.islower() else write_with_compressed_tensors
    weights, model, ids = write(folder, request.param), dense_model(), random_ids(40)
    with torch.no_grad():
        for name, module in projections(model).items():
            module.weight.copy_(weights[name])
        logits = model(torch.tensor([ids])).logits[0].numpy()
    return SimpleNamespace(folder=folder, weights=weights, ids=ids, logits=logits)


def test_weights_are_exact(written, device):
    config = json.loads((written.folder / "config.json").read_text())["quantization_config"]
    state = load_file(written.folder / "model.safetensors")
    for name, weight in written.weights.items():
        tensors = {key.removeprefix(f"{name}."): state[key] for key in state if key.startswith(f"{name}.")}
        layer = halfbyte.Linear.from_checkpoint(tensors, config, device, name=name)
        np.testing.assert_array_equal(layer.dequantize(), weight.numpy())


@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", "float32"), ("cuda", "float16"), ("cuda", "bfloat16")], indirect=["device"]
)
def test_load_gives_the_logits(written, device, dtype):
    logits = halfbyte.load(written.folder, device, dtype, activations="float").logits(written.ids)
    assert relative_error(logits, written.logits) < TOLERANCES[dtype]


def test_the_adapter_gives_the_logits_and_saves_the_layers(written, tmp_path):
    model = halfbyte.transformers.load(written.folder, device="cpu", dtype=torch.float32, activations="float")
    assert isinstance(model.model.layers[0].mlp.up_proj, halfbyte.torch.Linear)
    with torch.no_grad():
        logits = model(torch.tensor([written.ids])).logits[0].numpy()
    assert relative_error(logits, written.logits) < TOLERANCES["float32"]
    model.save_pretrained(tmp_path)
    saved = halfbyte.load(tmp_path, "cpu", activations="float")
    assert relative_error(saved.logits(written.ids), written.logits) < TOLERANCES["float32"]


def test_the_adapter_takes_the_config_from_modelopts_own_file(tmp_path):
    source, saved, ids = tmp_path / "source", tmp_path / "saved", random_ids(20)
    source.mkdir()
    expected = expected_logits(CONFIG, write_float_model(source, "modelopt nvfp4"), ids)
    halfbyte.transformers.load(source, device="cpu", dtype=torch.float32).save_pretrained(saved)
    model = halfbyte.transformers.load(saved, device="cpu", dtype=torch.float32, activations="float")
    with torch.no_grad():
        logits = model(torch.tensor([ids])).logits[0].numpy()
    assert relative_error(logits, expected) < TOLERANCES["float32"]


def test_gpt_oss_experts_are_those_of_transformers():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, config, _ = random_layer("gpt-oss", 24, 96)
    theirs = convert_moe_packed_tensors(*(torch.from_numpy(part)[None] for part in tensors.values()))
    ours = halfbyte.torch.Linear.from_checkpoint(tensors, config).dequantize()
    assert torch.equal(ours, theirs[0].T.float())


@pytest.mark.parametrize("name", ["fp8 e8m0", "compressed channel", "modelopt nvfp4", "compressed mxfp4"])
@pytest.mark.parametrize("first", [0, 176])
def test_shards_keep_their_weights(device, name, first):
    tensors, config, weight = random_layer(name, 352, 352)
    layer = halfbyte.torch.Linear.from_checkpoint(tensors, config, "meta")
    for axis, part in (("outputs", weight[first : first + 176]), ("inputs", weight[:, first : first + 176])):
        shard = layer._sharded(Shard(axis, first, 176)).to(device)
        np.testing.assert_array_equal(shard.dequantize().numpy(), part)


@pytest.mark.parametrize(
    ("method", "name", "dtype"),
    [("mxfp4", "experts.down_proj_blocks", "uint8"), ("fp8", "experts.down_proj", "float8_e4m3fn")],
)
def test_the_adapter_refuses_stacks_that_the_model_lacks(tmp_path, method, name, dtype):
    model = dense_model()
    model.config.quantization_config = {"quant_method": method}
    model.config.save_pretrained(tmp_path)
    stacked = {name: torch.zeros(2, 4, 16).to(getattr(torch, dtype))}
    save_file(model.state_dict() | stacked, tmp_path / "model.safetensors", {"format": "pt"})
    assert name in Checkpoint(tmp_path).tensors
    with pytest.raises(
        halfbyte.UnsupportedError, match=f"{name}: .* in stacked experts that the model takes"
    ):
        halfbyte.transformers.load(tmp_path, device="cpu")

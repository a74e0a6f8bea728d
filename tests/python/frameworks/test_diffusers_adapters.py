"""A pipeline's LoRA methods on FLUX.1, against the same calls on the stock model with PEFT."""

import numpy as np
import pytest

from accuracy import relative_error
from halfbyte import ArgumentError, CheckpointError, CheckpointWarning, UnsupportedError

torch = pytest.importorskip("torch")
diffusers = pytest.importorskip("diffusers")
peft = pytest.importorskip("peft")

from flux_models import (  # noqa: E402
    DOUBLE,
    SINGLE,
    WIDTH,
    output,
    pipeline_of,
    random_checkpoint,
    stock_model,
    write_checkpoint,
)
from image_models import random_lora  # noqa: E402

from halfbyte.diffusers import load_transformer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:::peft.tuners.tuners_utils")

TENSORS, DENSE = random_checkpoint("int4")
MODULES = [name.removesuffix(".weight") for name, value in DENSE.items() if value.ndim == 2]
FIRST = random_lora(DENSE, [DOUBLE + "attn.to_v", DOUBLE + "norm1.linear", SINGLE + "proj_out", "x_embedder"])
SECOND = random_lora(DENSE, [DOUBLE + "attn.to_q", SINGLE + "proj_out", "proj_out"], seed=100)


def values(*shape, scale=0.2):
    generator = torch.Generator().manual_seed(sum(shape))
    return (torch.randn(shape, generator=generator) * scale).bfloat16().float()


def pairs(shapes, down, up):
    """`shapes` has each name's outputs and inputs."""
    tensors = {}
    for name, (outputs, inputs) in shapes.items():
        tensors |= {
            f"{name}.{down}": values(4, inputs, scale=inputs**-0.5),
            f"{name}.{up}": values(outputs, 4),
        }
    return tensors


def xlabs():
    shapes = {f"double_blocks.0.processor.qkv_lora{stream}": (3 * WIDTH, WIDTH) for stream in (1, 2)}
    shapes |= {f"double_blocks.0.processor.proj_lora{stream}": (WIDTH, WIDTH) for stream in (1, 2)}
    shapes["single_blocks.0.processor.qkv_lora"] = 3 * WIDTH, WIDTH
    shapes["single_blocks.0.processor.proj_lora"] = (
        WIDTH,
        WIDTH,
    )  # Only for the attention's part of the inputs.
    return pairs(shapes, "down.weight", "up.weight")


def kohya():
    shapes = {"lora_unet_double_blocks_0_img_attn_qkv": (3 * WIDTH, WIDTH)}
    shapes["lora_unet_single_blocks_0_modulation_lin"] = 3 * WIDTH, WIDTH
    return pairs(shapes, "lora_down.weight", "lora_up.weight") | {
        f"{name}.alpha": torch.tensor(2.0) for name in shapes
    }


def with_alphas():
    names = [key.replace("lora_A.weight", "alpha") for key in FIRST if "lora_A" in key]
    return FIRST | {name: torch.tensor(2.0 ** (index % 3 + 1)) for index, name in enumerate(names)}


def for_a_narrower_model():
    return FIRST | {"transformer.x_embedder.lora_A.weight": values(4, 8)}


def control():
    """As Black Forest Labs publishes Canny and Depth: twice the inputs, biases, and new norms."""
    shapes = {"img_in": (WIDTH, 32), "txt_in": (WIDTH, 24), "final_layer.linear": (16, WIDTH)}
    shapes["final_layer.adaLN_modulation.1"] = 2 * WIDTH, WIDTH
    for name, inputs in (("time", 256), ("vector", 8), ("guidance", 256)):
        shapes |= {f"{name}_in.in_layer": (WIDTH, inputs), f"{name}_in.out_layer": (WIDTH, WIDTH)}
    sizes = {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.0": (4, 1), "mlp.2": (1, 4)}
    norms = {}
    for stream in ("double_blocks.0.img", "double_blocks.0.txt"):
        shapes |= {f"{stream}_{name}": (n * WIDTH, k * WIDTH) for name, (n, k) in sizes.items()}
        for part in ("query", "key"):
            norms[f"{stream}_attn.norm.{part}_norm.scale"] = 1 + values(128).roll(len(norms))
    biases = {f"{name}.lora_B.bias": values(outputs) for name, (outputs, _) in shapes.items()}
    return pairs(shapes, "lora_A.weight", "lora_B.weight") | biases | norms


def with_biases():
    heights = {module: len(DENSE[f"{module}.weight"]) for module in MODULES}
    return random_lora(DENSE, MODULES) | {
        f"transformer.{name}.lora_B.bias": values(heights[name]) for name in heights
    }


def dora():
    modules = [module for module in MODULES if not module.endswith("to_k")]
    norms = {module: torch.tensor(DENSE[f"{module}.weight"]).norm(dim=1) for module in modules}
    return random_lora(DENSE, modules) | {
        f"transformer.{module}.lora_magnitude_vector": norm * (1 + values(len(norm)))
        for module, norm in norms.items()
    }


class Twins:
    """Two pipelines that get the same calls."""

    def __init__(self, model):
        self.model, self.own, self.stock = model, pipeline_of(model), pipeline_of(stock_model(DENSE))

    def __call__(self, method, *arguments, **options):
        for pipeline in (self.own, self.stock):
            getattr(pipeline, method)(*arguments, **options)
        assert self.own.get_list_adapters() == self.stock.get_list_adapters()
        assert self.own.get_active_adapters() == self.stock.get_active_adapters()
        assert self.own.fused_loras == self.stock.fused_loras
        return self.compared()

    def compared(self, **options):
        with torch.no_grad():
            found, expected = (output(each.transformer, **options) for each in (self.own, self.stock))
        assert relative_error(found, expected) < 1e-4
        return found


@pytest.fixture
def path(tmp_path):
    return write_checkpoint(tmp_path / "flux.safetensors", TENSORS)


@pytest.fixture
def both(path):
    return Twins(load_transformer(path, "cpu", "float", dtype="float32"))


@pytest.mark.parametrize(
    "make", [xlabs, kohya, with_alphas, for_a_narrower_model, control, with_biases, dora]
)
def test_each_kind_of_lora_has_the_effect_that_it_has_in_diffusers(both, make):
    before = output(both.model)
    found = both("load_lora_weights", make(), "style")
    assert relative_error(found, before) > 0.02
    both.compared(joint_attention_kwargs={"scale": 0.5})
    both.stock.fuse_lora()
    both.stock.transformer.unload_lora()
    torch.testing.assert_close(
        both.model.dequantize(), dict(both.stock.transformer.state_dict()), rtol=1e-4, atol=1e-5
    )

    both.own.unload_lora_weights()
    np.testing.assert_array_equal(output(both.model), before)
    both.model.load_lora(make())
    assert relative_error(output(both.model), found) < 1e-6


@pytest.mark.parametrize("make", [control, dora])
def test_loras_beside_the_layers_on_each_device(path, device, both, make):
    expected = both("load_lora_weights", make())
    model = load_transformer(path, "cpu", "float")
    pipeline_of(model).load_lora_weights(make())
    found = output(model.to(device))
    assert relative_error(found, expected) < 2e-2
    if make is dora:
        torch.compiler.reset()
        np.testing.assert_array_equal(output(torch.compile(model, fullgraph=True, backend="eager")), found)


def test_switching_between_adapters(both):
    base = output(both.model)
    first = both("load_lora_weights", FIRST, "first")
    both("load_lora_weights", SECOND)
    mixed = both("set_adapters", ["first", "default_1"], [0.5, {"transformer": 2.0}])
    assert both.model.loras == {"first": 0.5, "default_1": 2.0}
    np.testing.assert_array_equal(both("disable_lora"), base)
    np.testing.assert_array_equal(both("enable_lora"), mixed)
    np.testing.assert_array_equal(both("set_adapters", "first"), first)
    both("delete_adapters", "default_1")
    doubled = {key: 2 * value for key, value in FIRST.items()}
    assert relative_error(both("load_lora_weights", doubled, "first", hotswap=True), first) > 0.1
    np.testing.assert_array_equal(both("unload_lora_weights"), base)


def test_a_dora_between_two_loras(both):
    for name, lora in (("first", FIRST), ("dora", dora()), ("second", SECOND)):
        both("load_lora_weights", lora, name)
    both("set_adapters", ["first", "dora", "second"], [1.0, 0.5, 2.0])


def test_a_fused_lora_stays(both):
    base = output(both.model)
    both("load_lora_weights", FIRST, "first")
    fused = both("fuse_lora", lora_scale=0.5)
    np.testing.assert_array_equal(both.compared(joint_attention_kwargs={"scale": 2.0}), fused)
    both("unfuse_lora")
    assert relative_error(both.compared(joint_attention_kwargs={"scale": 2.0}), fused) > 0.02
    both("fuse_lora")
    assert relative_error(both("unload_lora_weights"), base) > 0.02
    both("load_lora_weights", SECOND, "first")


def test_a_file_with_a_header_and_keys_for_the_text_encoder(both, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.CLIPTextConfig(**sizes, vocab_size=4, bos_token_id=0, eos_token_id=1)
    for pipeline in (both.own, both.stock):
        pipeline.text_encoder = transformers.CLIPTextModel(config)
    diffusers.FluxPipeline.save_lora_weights(
        tmp_path / "lora",
        {key.removeprefix("transformer."): value for key, value in SECOND.items()},
        pairs({"text_model.encoder.layers.0.self_attn.q_proj": (8, 8)}, "lora_A.weight", "lora_B.weight"),
        transformer_lora_adapter_metadata={"r": 4, "lora_alpha": 16, "target_modules": ["to_q", "proj_out"]},
        text_encoder_lora_adapter_metadata={"r": 4, "lora_alpha": 4, "target_modules": ["q_proj"]},
    )
    options = {"weight_name": "pytorch_lora_weights.safetensors", "adapter_name": "style"}
    found = both("load_lora_weights", str(tmp_path / "lora"), **options)
    assert both.own.get_list_adapters() == {"transformer": ["style"], "text_encoder": ["style"]}
    both.model.unload_lora()
    both.model.load_lora_adapter(str(tmp_path / "lora"), **options)
    np.testing.assert_array_equal(output(both.model), found)


@pytest.mark.parametrize(
    ("lora", "name"),
    [
        (FIRST | pairs({"transformer.layers.7": (8, 8)}, "lora_A.weight", "lora_B.weight"), "layers.7"),
        (
            kohya() | pairs({"lora_unet_img_in": (WIDTH, 16)}, "lora_down.weight", "lora_up.weight"),
            "x_embedder",
        ),
        (
            pairs({"transformer.proj_out": (16, WIDTH)}, "lora_down.weight", "lora_up.weight")
            | {"transformer.proj_out.alpha": torch.tensor(1.0)},
            "transformer.proj_out.alpha",
        ),
    ],
    ids=["layer", "kohya", "alpha"],
)
def test_keys_that_diffusers_leaves_out_are_named(both, lora, name):
    with pytest.warns(CheckpointWarning, match=f"not applied: '{name}"):
        both("load_lora_weights", lora)


def test_mistakes_change_nothing(both):
    before = both("load_lora_weights", FIRST, "first")
    own, other = both.own, {"transformer.layers.0.lora_A.weight": values(4, 4)}
    for call, error, message in [
        (
            lambda: own.load_lora_weights(SECOND, "first"),
            ArgumentError,
            "adapter_name: expected a string that no",
        ),
        (lambda: own.load_lora_weights(SECOND, "new", hotswap=True), ArgumentError, "expected a loaded LoRA"),
        (lambda: own.load_lora_weights(other), UnsupportedError, "no place for 'layers.0"),
        (
            lambda: own.load_lora_weights({"weight": values(4)}),
            CheckpointError,
            "no key that the pipeline knows",
        ),
        (lambda: own.set_adapters("first", {"transformer": {"attn": 1}}), ArgumentError, "weights: expected"),
        (lambda: both.model.add_adapter(peft.LoraConfig()), UnsupportedError, "no adapter can be trained"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert both.model.loras == {"first": 1}
    np.testing.assert_array_equal(output(both.model), before)

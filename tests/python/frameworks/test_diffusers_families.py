"""Nunchaku's Qwen-Image and SANA files, against the stock models with the same weights."""

import copy
import json

import numpy as np
import pytest

from accuracy import relative_error
from halfbyte import CheckpointError, UnsupportedError
from svdq_layers import usable_route

torch = pytest.importorskip("torch")
diffusers = pytest.importorskip("diffusers")

from image_models import BLOCK, QWEN, SANA, random_lora  # noqa: E402

from halfbyte.diffusers import load_transformer  # noqa: E402
from halfbyte.torch import SvdqLinear  # noqa: E402

families = pytest.mark.parametrize("family", [QWEN, SANA], ids=["qwen", "sana"])


@pytest.fixture
def exact(tmp_path):
    def load(family, kind="int4", **options):
        return load_transformer(
            family.write(tmp_path / "model", kind, **options), "cpu", "float", dtype="float32"
        )

    return load


@pytest.mark.parametrize(
    ("family", "kind"), [(QWEN, "int4"), (QWEN, "nvfp4"), (SANA, "int4"), (SANA, "nvfp4"), (SANA, "w8a8")]
)
def test_it_is_the_stock_model_with_the_same_weights(exact, family, kind):
    model, stock = exact(family, kind), family.stock(kind)
    assert isinstance(model, family.stock_class)
    for batch in (1, 2):
        assert relative_error(family.output(model, batch), family.output(stock, batch)) < 1e-4
    torch.testing.assert_close(model.dequantize(), dict(stock.state_dict()), rtol=1e-5, atol=1e-6)


@families
@pytest.mark.parametrize(
    ("route", "dtype"),
    [("float", None), ("float", torch.float16), ("auto", None), ("fp8", None), ("int4", None)],
)
def test_routes(tmp_path, device, family, route, dtype):
    tolerance = {"float": 2e-2, "int4": 0.2}.get(usable_route(device, route), 5e-2)
    model = load_transformer(family.write(tmp_path / "model"), device, route, dtype=dtype)
    assert (model.dtype, model.device.type) == (dtype or torch.bfloat16, device)
    assert relative_error(family.output(model), family.output(family.stock())) < tolerance


def test_sana_runs_w8a8_layers_and_linear_attention_in_one_kernel(tmp_path, device, monkeypatch):
    header = json.dumps({"method": "svdquant", "weight": {"dtype": "int8"}, "activation": {"dtype": "int8"}})
    model = load_transformer(SANA.write(tmp_path / "model", "w8a8", quantization_config=header), device)
    calls, fused = [], SvdqLinear.linear_attention
    monkeypatch.setattr(
        SvdqLinear, "linear_attention", lambda *given: calls.append(given[0]) or fused(*given)
    )
    assert relative_error(SANA.output(model), SANA.output(SANA.stock("w8a8"))) < 5e-2
    assert [(each.layer.weight_type, each.layer.activations) for each in calls] == [("int8", "int8")]


@families
def test_it_moves_and_compiles(tmp_path, device, family):
    model = load_transformer(family.write(tmp_path / "model"), "cpu", "float")
    assert model.state_dict().keys() == {name for name in family.checkpoint("int4")[0] if "pag_" not in name}
    moved = copy.deepcopy(model).to(device)
    expected = family.output(moved)
    assert relative_error(expected, family.output(model)) < 2e-2
    torch.compiler.reset()
    np.testing.assert_array_equal(
        family.output(torch.compile(moved, fullgraph=True, backend="eager")), expected
    )


def test_qwen_image_edit_modulates_its_condition_apart(exact):
    found = QWEN.output(exact(QWEN, config={"zero_cond_t": True}))
    assert relative_error(found, QWEN.output(QWEN.stock(zero_cond_t=True))) < 1e-4
    assert relative_error(found, QWEN.output(QWEN.stock())) > 1e-3


@pytest.mark.parametrize("guided", [False, True])
def test_sana_with_perturbed_attention(exact, guided):
    def perturbed(model):
        absent = dict.fromkeys(("tokenizer", "text_encoder", "vae", "scheduler"))
        diffusers.SanaPAGPipeline(transformer=model, **absent)._set_pag_attn_processor(["blocks.0"], guided)
        return SANA.output(model, 2 + guided)

    model = exact(SANA)
    processors, plain = model.attn_processors, SANA.output(model, 2 + guided)
    found = perturbed(model)
    assert relative_error(found, perturbed(SANA.stock())) < 1e-4 < 0.1 < relative_error(found, plain)
    model.set_attn_processor(processors)
    np.testing.assert_array_equal(SANA.output(model, 2 + guided), plain)


def test_sana_applies_a_bias_that_nunchaku_leaves_out(exact):
    name = BLOCK + "attn.out_proj.bias"
    stock = SANA.stock()
    stock.transformer_blocks[0].attn1.to_out[0].bias += 1
    model = exact(SANA, tensors=SANA.checkpoint("int4")[0] | {name: np.ones(256, np.float32)})
    assert relative_error(SANA.output(model), SANA.output(stock)) < 1e-4


@pytest.mark.parametrize(
    ("family", "kind", "pipeline", "absent"),
    [
        (QWEN, "int4", "QwenImagePipeline", "scheduler vae text_encoder tokenizer"),
        (SANA, "int4", "SanaPipeline", "scheduler vae text_encoder tokenizer"),
        (SANA, "w8a8", "SanaPipeline", "scheduler vae text_encoder tokenizer"),
    ],
)
def test_a_pipelines_lora_on_every_linear_layer(exact, family, kind, pipeline, absent):
    pytest.importorskip("peft")
    model, stock = exact(family, kind), family.stock(kind)
    linear = [name for name, module in stock.named_modules() if isinstance(module, torch.nn.Linear)]
    lora, before = random_lora(stock.state_dict(), linear), family.output(model)
    for each in (model, stock):
        getattr(diffusers, pipeline)(transformer=each, **dict.fromkeys(absent.split())).load_lora_weights(
            lora
        )
    found, expected = (family.output(each, attention_kwargs={"scale": 0.5}) for each in (model, stock))
    assert relative_error(found, expected) < 1e-4 < 0.1 < relative_error(found, before)


@pytest.mark.parametrize(
    ("family", "config", "error", "message"),
    [
        (QWEN, {"attention_head_dim": 64}, UnsupportedError, "heads of 64"),
        (QWEN, {"num_attention_heads": 1}, CheckpointError, "expected floats"),
        (SANA, {"qk_norm": "rms_norm_across_heads"}, UnsupportedError, "qk_norm"),
        (SANA, {"cross_attention_head_dim": 64}, UnsupportedError, "cross-attention of 160 by 128"),
        (SANA, {"mlp_ratio": "2.5"}, CheckpointError, "mlp_ratio: expected a positive number"),
        (SANA, {"attention_bias": True}, CheckpointError, "no tensor .*attn.qkv_proj.bias"),
        (SANA, {"interpolation_scale": "x"}, CheckpointError, "diffusers cannot build this model"),
    ],
)
def test_other_configs_are_refused(exact, family, config, error, message):
    with pytest.raises(error, match=message):
        exact(family, config=config)

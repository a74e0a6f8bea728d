"""Rounding a loaded dense model."""

import copy

import pytest

import halfbyte

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from twin_models import SIZES, dense_model, error, logits, token_ids  # noqa: E402

from halfbyte.torch import Linear  # noqa: E402
from halfbyte.transformers import load, quantize  # noqa: E402

IDS = token_ids(1, 20)
PIXELS = torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
VISION = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 8,
}
IA3 = {"target_modules": ["q_proj"], "feedforward_modules": []}


def quantized_names(model):
    return {name for name, module in model.named_modules() if isinstance(module, Linear)}


@pytest.mark.parametrize("weights", ["int4", "int8"])
def test_it_rounds_as_the_native_loader_does_and_can_be_saved(tmp_path, weights):
    model = dense_model("qwen2", tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "dense")
    assert quantize(model, weights, activations="float") is model
    assert len(quantized_names(model)) == 14
    model.save_pretrained(tmp_path / "saved")

    found = logits(model, IDS)
    assert torch.equal(logits(load(tmp_path / "saved", activations="float"), IDS), found)
    for folder, rounding in (("dense", weights), ("saved", None)):
        native = halfbyte.load(tmp_path / folder, "cpu", weights=rounding, activations="float")
        assert error(found[0], torch.from_numpy(native.logits(IDS[0]))) < 1e-4


@pytest.mark.parametrize("model_type", ["bloom", "opt"])
def test_other_architectures_stay_close_to_dense(tmp_path, device, model_type):
    model = dense_model(model_type, initializer_range=0.02).to(device, torch.bfloat16)
    expected = logits(model, IDS)
    found = logits(quantize(model, "int8"), IDS)
    assert 0 < error(found, expected) < 3e-2
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path, device=device), IDS), found)


@pytest.mark.parametrize(("model_type", "kind"), [("gpt2", "Conv1D"), ("llama4_text", "Llama4TextExperts")])
def test_a_model_that_transformers_would_misread_runs_but_is_not_saved(tmp_path, device, model_type, kind):
    model = dense_model(
        model_type, initializer_range=0.02, **({} if kind == "Conv1D" else {"moe_layers": [1]})
    )
    expected = logits(model.to(device, torch.bfloat16), IDS)
    found = logits(quantize(model, "int8", skip=[] if kind == "Conv1D" else ["*.experts"]), IDS)
    assert 0 < float((found - expected).norm(dim=-1).median() / expected.norm(dim=-1).median()) < 3e-2
    with pytest.raises(halfbyte.UnsupportedError, match=f"random weights in each {kind}"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model_type", "dense"),
    [
        ("mamba", {"dt_proj", "lm_head"}),
        ("jamba", {"dt_proj", "lm_head"}),
        ("rwkv", {"output", "value", "head"}),  # It divides these in place.
        ("mamba2", {"lm_head"}),  # Only its training uses a weight.
        ("bloom", {"lm_head"}),
    ],
)
def test_layers_whose_weights_the_model_uses_stay_dense(model_type, dense):
    model = dense_model(model_type, initializer_range=0.02)
    expected = logits(copy.deepcopy(model), IDS)
    assert 0 < error(logits(quantize(model, "int8", activations="float"), IDS), expected) < 3e-2
    left = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    assert {name.rpartition(".")[2] for name in left} == dense


def siglip():
    return transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**VISION)), {"pixel_values": PIXELS}


def with_vision(model_class, image_tokens, **options):
    text = dense_model(initializer_range=0.02).config.to_dict()
    text = {key: text[key] for key in SIZES}
    config = model_class.config_class(vision_config=VISION, text_config=text, image_token_index=95, **options)
    return model_class(config), {
        "pixel_values": PIXELS,
        "input_ids": torch.tensor([[3, *[95] * image_tokens, 4]]),
    }


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 96}
    parts = {f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()}
    config = transformers.WhisperConfig(
        vocab_size=96, pad_token_id=0, d_model=64, max_source_positions=8, **parts
    )
    inputs = {"input_features": torch.randn(1, 80, 16), "decoder_input_ids": IDS}
    return transformers.WhisperForConditionalGeneration(config), inputs


OTHER_KINDS = {
    "siglip": siglip,
    "gemma3": lambda: with_vision(transformers.Gemma3ForConditionalGeneration, 1, mm_tokens_per_image=1),
    "llava": lambda: with_vision(transformers.LlavaForConditionalGeneration, 4, vision_feature_layer=-1),
    "whisper": whisper,
}


@pytest.mark.parametrize(
    ("kind", "stock"), [*((kind, False) for kind in OTHER_KINDS), ("gemma3", True), ("llava", True)]
)
@torch.no_grad()
def test_other_kinds_of_model_run_and_come_back_whole(tmp_path, kind, stock):
    if stock:
        pytest.importorskip("compressed_tensors")
    torch.manual_seed(0)
    model, inputs = OTHER_KINDS[kind]()
    expected = model.eval()(**inputs)[0]
    found = quantize(model, "int8", activations="float")(**inputs)[0]
    assert 0 < error(found, expected) < 3e-2
    model.save_pretrained(tmp_path)
    again = type(model).from_pretrained(tmp_path) if stock else load(tmp_path, activations="float")
    assert type(again) is type(model)
    assert error(again(**inputs)[0], found) < 1e-5


def test_scales_that_are_renamed_have_the_models_type():
    model = quantize(OTHER_KINDS["gemma3"]()[0].bfloat16())
    scales = [tensor for name, tensor in model.state_dict().items() if name.endswith("weight_scale")]
    assert {tensor.dtype for tensor in scales} == {torch.bfloat16}


def test_a_lora_stays_exact_and_can_be_unloaded(tmp_path):
    peft = pytest.importorskip("peft")
    model, base = dense_model(), quantize(dense_model(), activations="float")
    config = peft.LoraConfig(r=32, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(model, config).eval()
    merged = dense_model()
    for name, module in model.named_modules():
        if name in quantized_names(base):
            change = module.get_delta_weight("default") if hasattr(module, "lora_A") else 0
            merged.get_submodule(name).weight.data = base.get_submodule(name).dequantize() + change
    quantize(model, activations="float")
    assert error(logits(model, IDS), logits(merged, IDS)) < 1e-4
    tuned.unload().save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path, activations="float"), IDS), logits(base, IDS))

    for other in (peft.LoraConfig(target_modules=["q_proj"], use_dora=True), peft.IA3Config(**IA3)):
        with pytest.raises(halfbyte.UnsupportedError, match="q_proj: only a plain LoRA"):
            quantize(peft.get_peft_model(dense_model(), other).get_base_model())


def test_what_stays_dense():
    model = quantize(dense_model(intermediate_size=100), skip=["*.self_attn.*", "model.layers.1.*"])
    assert quantized_names(model) == {"model.layers.0.mlp.gate_proj", "model.layers.0.mlp.up_proj"}
    with pytest.warns(
        RuntimeWarning, match=r"experts 'model\.layers\.0\.mlp\.experts' and 1 more stay dense"
    ):
        quantize(dense_model("mixtral", intermediate_size=100))


def test_wrong_arguments_leave_the_model_dense():
    model = dense_model()
    model.model.layers[1].mlp.up_proj.weight.data[3, 4] = torch.nan
    for options, message in [
        ({"weights": "int3"}, "weights: expected int4 or int8"),
        ({"skip": "lm_head"}, "skip: expected a list"),
        ({"skip": ["up_proj"]}, "skip: expected names of linear layers or experts, found 'up_proj'"),
        ({"skip": ["*"]}, "expected linear layers to quantize"),
        ({}, "model.layers.1.mlp.up_proj: weight: "),
    ]:
        with pytest.raises(halfbyte.ArgumentError, match=message):
            quantize(model, **options)
    assert not quantized_names(model)
    with pytest.raises(halfbyte.ArgumentError, match="found a quantized one"):
        quantize(quantize(dense_model()))

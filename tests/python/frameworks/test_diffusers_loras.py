"""LoRAs on the FLUX.1 transformer, against the stock model with each merged into its weights."""

import copy
import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from accuracy import relative_error
from halfbyte import ArgumentError, CheckpointError, CheckpointWarning, UnsupportedError
from svdq_layers import normal, wide

torch = pytest.importorskip("torch")
pytest.importorskip("diffusers")

from flux_models import DOUBLE, SINGLE, output, random_checkpoint, stock_model, write_checkpoint  # noqa: E402

from halfbyte.diffusers import load_transformer  # noqa: E402

TENSORS, DENSE = random_checkpoint("int4")
MODULES = [name.removesuffix(".weight") for name, value in DENSE.items() if value.ndim == 2]
RANK = 4

KOHYA = {
    "double_blocks_0_img_attn_qkv": [f"{DOUBLE}attn.to_{part}" for part in "qkv"],
    "double_blocks_0_txt_attn_qkv": [f"{DOUBLE}attn.add_{part}_proj" for part in "qkv"],
    "double_blocks_0_img_attn_proj": [f"{DOUBLE}attn.to_out.0"],
    "double_blocks_0_txt_attn_proj": [f"{DOUBLE}attn.to_add_out"],
    "double_blocks_0_img_mlp_0": [f"{DOUBLE}ff.net.0.proj"],
    "double_blocks_0_txt_mlp_2": [f"{DOUBLE}ff_context.net.2"],
    "double_blocks_0_txt_mod_lin": [f"{DOUBLE}norm1_context.linear"],
    "single_blocks_0_linear1": [*(f"{SINGLE}attn.to_{part}" for part in "qkv"), f"{SINGLE}proj_mlp"],
    "single_blocks_0_linear2": [f"{SINGLE}proj_out"],
    "single_blocks_0_modulation_lin": [f"{SINGLE}norm.linear"],
    "img_in": ["x_embedder"],
    "txt_in": ["context_embedder"],
    "vector_in_out_layer": ["time_text_embed.text_embedder.linear_2"],
    "final_layer_linear": ["proj_out"],
    "final_layer_adaLN_modulation_1": ["norm_out.linear"],
}


def matrices(modules, seed):
    shapes = [DENSE[f"{module}.weight"].shape for module in modules]
    down = normal(RANK, shapes[0][1], scale=shapes[0][1] ** -0.5, seed=seed)
    return down, normal(sum(shape[0] for shape in shapes), RANK, scale=0.2, seed=seed + 1)


def diffusers_lora(modules=MODULES, seed=0):
    """Its tensors, and what it adds to each weight."""
    tensors, changes = {}, {}
    for index, module in enumerate(modules):
        down, up = matrices([module], seed + 2 * index)
        tensors |= {f"transformer.{module}.lora_A.weight": down, f"transformer.{module}.lora_B.weight": up}
        changes[module] = wide(up) @ wide(down)
    return tensors, changes


def kohya_lora(alpha):
    tensors, changes = {}, {}
    for index, (name, modules) in enumerate(KOHYA.items()):
        down, up = matrices(modules, 2 * index)
        tensors |= {f"lora_unet_{name}.lora_down.weight": down, f"lora_unet_{name}.lora_up.weight": up}
        if alpha:
            tensors[f"lora_unet_{name}.alpha"] = np.array(alpha, np.float32)
        whole = wide(up) @ wide(down) * (alpha or RANK) / RANK
        for module in modules:
            changes[module], whole = np.split(whole, [len(DENSE[f"{module}.weight"])])
    changes["norm_out.linear"] = np.vstack(np.split(changes["norm_out.linear"], 2)[::-1])
    return tensors, changes


def assert_merged(model, *loras):
    """Each of `loras` is a strength and the changes."""
    state = dict(DENSE)
    for strength, changes in loras:
        for module, change in changes.items():
            state[f"{module}.weight"] = (state[f"{module}.weight"] + strength * change).astype(np.float32)
    assert relative_error(output(model), output(stock_model(state))) < 1e-4
    for name, value in model.dequantize().items():
        assert relative_error(value.numpy(), state[name]) < 1e-6, name


@pytest.fixture
def path(tmp_path):
    return write_checkpoint(tmp_path / "flux.safetensors", TENSORS)


@pytest.fixture
def model(path):
    return load_transformer(path, "cpu", "float", dtype="float32")


@pytest.mark.parametrize(
    "modules", [MODULES, [DOUBLE + "attn.to_q", DOUBLE + "attn.to_v"]], ids=["all", "qv"]
)
def test_diffusers_naming(model, modules):
    tensors, changes = diffusers_lora(modules)
    model.load_lora(tensors, strength=0.75)
    assert_merged(model, (0.75, changes))


@pytest.mark.parametrize("alpha", [None, 2])
def test_kohya_naming(model, tmp_path, alpha):
    tensors, changes = kohya_lora(alpha)
    save_file(tensors, tmp_path / "lora.safetensors")
    model.load_lora(tmp_path / "lora.safetensors")
    assert_merged(model, (1, changes))
    assert model.transformer_blocks[0].qkv_proj.layer.rank == 16 + RANK


def test_alpha_in_the_header(model, tmp_path):
    tensors, changes = diffusers_lora(["x_embedder", SINGLE + "proj_mlp"])
    config = {"transformer.lora_alpha": 8, "transformer.alpha_pattern": {"proj_mlp": 1}}
    save_file(tensors, tmp_path / "lora", {"lora_adapter_metadata": json.dumps(config)})
    model.load_lora(tmp_path / "lora")
    assert_merged(model, (2, {"x_embedder": changes.pop("x_embedder")}), (0.25, changes))


def test_an_alpha_pattern_has_a_time_limit(model, tmp_path, monkeypatch):
    monkeypatch.setattr("halfbyte._formats.patterns.LIMIT_SECONDS", 0.1)
    tensors, _ = diffusers_lora([SINGLE + "proj_mlp"])
    config = {"alpha_pattern": {r"(.|.|\w)*\d\d": 1}}
    save_file(tensors, tmp_path / "lora", {"lora_adapter_metadata": json.dumps(config)})
    with pytest.raises(CheckpointError, match=r"alpha_pattern: .* time limit"):
        model.load_lora(tmp_path / "lora")


@pytest.mark.parametrize("rslora", [False, True])
@pytest.mark.parametrize("writer", ["peft", "diffusers"])
def test_alpha_as_peft_and_diffusers_save_it(model, tmp_path, writer, rslora):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=RANK,
        lora_alpha=16,
        target_modules=["to_q", "to_out.0", "x_embedder"],
        alpha_pattern={"to_out.0": 2},
        use_rslora=rslora,
        init_lora_weights=False,
    )
    tuned = stock_model(DENSE)
    if writer == "peft":
        save = peft.get_peft_model(tuned, config).save_pretrained
    else:
        tuned.add_adapter(config)
        save = tuned.save_lora_adapter
    for name, matrix in tuned.named_parameters():
        if "lora_" in name:  # As the low-rank branch holds them.
            matrix.data = matrix.data.bfloat16().float()
    save(tmp_path / "lora")
    model.load_lora(next((tmp_path / "lora").glob("*.safetensors")))
    assert relative_error(output(model), output(tuned.requires_grad_(False))) < 1e-4


def test_a_config_beside_the_file_is_for_pefts_files_alone(model, tmp_path):
    tensors, changes = diffusers_lora(["x_embedder"])
    for name in ("other", "adapter_model"):
        save_file(tensors, tmp_path / f"{name}.safetensors")
    for key, value in [
        ("peft_type", "ADALORA"),
        ("use_qalora", True),
        ("init_lora_weights", "pissa_niter_4"),
    ]:
        (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_alpha": 16, key: value}))
        with pytest.raises(UnsupportedError, match=f"{key}: "):
            model.load_lora(tmp_path / "adapter_model.safetensors")
    model.load_lora(tmp_path / "other.safetensors")
    assert_merged(model, (1, changes))


def test_compiled_code_follows_loras_on_every_kind_of_layer(path, device):
    model = load_transformer(path, device)
    torch.compiler.reset()
    compiled = torch.compile(
        model, **{"mode": "reduce-overhead"} if device == "cuda" else {"backend": "eager"}
    )
    last = np.zeros(())  # The LoRAs are strong, since Inductor rounds otherwise than the plain model.
    for change, options in [
        (lambda: None, {}),
        (lambda: model.load_lora(diffusers_lora(["x_embedder", DOUBLE + "norm1.linear"])[0], "side", 8), {}),
        (lambda: model.load_lora(diffusers_lora([DOUBLE + "attn.to_v"])[0], strength=8), {}),
        (lambda: model.unload_lora("side"), {}),
        (lambda: None, {"joint_attention_kwargs": {"scale": -1.0}}),
    ]:
        change()
        with torch.no_grad():
            found = [output(compiled, **options) for _ in range(3)]
            expected = output(model, **options)
        # Far nearer to the changed model than to the one before.
        assert max(np.linalg.norm(each - expected) for each in found) < 0.1 * np.linalg.norm(last - expected)
        last = expected


def test_several_loras_and_the_pipelines_scale(model):
    (first, first_changes), (second, second_changes) = diffusers_lora(), kohya_lora(None)
    model.load_lora(first, "first")
    model.load_lora(second, "second", 0.5)
    halved = output(model, joint_attention_kwargs={"scale": 0.5})
    assert_merged(model, (1, first_changes), (0.5, second_changes))
    model.set_lora_strength("first", 0.5)
    model.set_lora_strength("second", 0.25)
    np.testing.assert_array_equal(output(model), halved)

    twin = copy.deepcopy(model)
    model.unload_lora("first")
    assert model.loras == {"second": 0.25}
    assert_merged(model, (0.25, second_changes))
    np.testing.assert_array_equal(output(twin), halved)


@pytest.mark.parametrize("route", ["auto", "int4"])
def test_strengths_do_not_linger(path, device, route):
    tensors, _ = diffusers_lora()
    model, fresh = (load_transformer(path, device, route) for _ in range(2))
    base = output(model)
    model.load_lora(tensors)
    assert relative_error(output(model), base) > 0.1
    model.set_lora_strength("default", 0.5)
    fresh.load_lora(tensors, strength=0.5)
    np.testing.assert_array_equal(output(model), output(fresh))
    model.set_lora_strength("default", 0)
    fresh.unload_lora()
    for each in (model, fresh):
        np.testing.assert_array_equal(output(each), base)


def test_keys_for_the_text_encoders_are_reported(model):
    tensors, changes = kohya_lora(None)
    with pytest.warns(CheckpointWarning, match="not applied: 'lora_te1_layer_0.alpha'"):
        model.load_lora(tensors | {"lora_te1_layer_0.alpha": np.ones(1)})
    assert_merged(model, (1, changes))


LAST = f"transformer.{SINGLE}proj_out"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"lora_unet_double_blocks_7_img_mlp_0.alpha": 1},
            UnsupportedError,
            "no place for .*blocks_7_img_mlp_0",
        ),
        ({f"{LAST}.dora_scale": 1}, UnsupportedError, "no place for .*dora_scale"),
        ({f"{LAST}.diff_b": np.ones(256)}, UnsupportedError, "no place for .*diff_b"),
        ({f"{LAST}.weight": normal(256, 1280)}, UnsupportedError, "no place for .*proj_out.weight"),
        ({"double_blocks.0.processor.mlp_lora.up.weight": 1}, UnsupportedError, "no place for .*mlp_lora"),
        ({f"{LAST}.lora_magnitude_vector": 1}, CheckpointError, r"vector: expected shape \[256\]"),
        ({f"{LAST}.lora_A.weight": normal(4, 1281)}, CheckpointError, r"expected shape \[4, 1280\]"),
        ({"img_attn.norm.query_norm.scale": 1}, CheckpointError, "cannot convert this Control LoRA"),
        ({f"{LAST}.lora_B.weight": None}, CheckpointError, "its up matrix is missing"),
        (
            {f"{LAST}.lora_B.weight": normal(256, 5)},
            CheckpointError,
            r"expected shape \[256, 4\], found \[256, 5\]",
        ),
        ({f"{LAST}.alpha": np.nan}, CheckpointError, "alpha: expected finite"),
        ({f"{LAST}.lora_down.weight": normal(4, 1280)}, CheckpointError, "name the same tensor"),
    ],
)
def test_a_bad_lora_changes_nothing(model, change, error, message):
    before = output(model)
    with pytest.raises(error, match=message):
        model.load_lora(
            {key: value for key, value in (diffusers_lora()[0] | change).items() if value is not None}
        )
    assert model.loras == {}
    np.testing.assert_array_equal(output(model), before)


def test_a_lora_that_fails_halfway_is_taken_out_again(path):
    model = load_transformer(path, "cpu", "float", dtype="float16")
    before = output(model)
    with pytest.raises(ArgumentError, match="up"):
        model.load_lora(diffusers_lora()[0] | {f"{LAST}.lora_B.weight": np.full((256, RANK), 1e30)})
    assert model.transformer_blocks[0].qkv_proj.layer.rank == 16
    np.testing.assert_array_equal(output(model), before)


def test_more_ranks_than_a_branch_holds(model):
    module = DOUBLE + "attn.to_v"
    down, up = normal(1024, 256, scale=1 / 16), normal(256, 1024, scale=1 / 64, seed=2)
    model.load_lora({f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up})
    assert_merged(model, (1, {module: wide(up) @ wide(down)}))


def test_the_original_names_as_fal_and_comfyui_write_them(model):
    tensors, changes = kohya_lora(None)
    renamed = {
        key.replace("lora_unet_", "base_model.model.")
        .replace("lora_down", "lora_A")
        .replace("lora_up", "lora_B"): value
        for key, value in tensors.items()
    }
    model.load_lora(renamed | {"diffusion_model.img_in.diff_b": np.zeros(256)})
    assert_merged(model, (1, changes))


def test_wrong_names_and_strengths(model):
    tensors, _ = diffusers_lora(["x_embedder"])
    model.load_lora(tensors, "style")
    for call, message in [
        (lambda: model.load_lora(tensors, "style"), "name: expected a string that no loaded LoRA has"),
        (lambda: model.unload_lora("other"), r"name: expected a loaded LoRA, of \['style'\]"),
        (lambda: model.set_lora_strength("style", float("inf")), "strength: expected a finite number"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            call()
    assert model.loras == {"style": 1}

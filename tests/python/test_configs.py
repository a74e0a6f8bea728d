"""The spellings and per-module rules of quantization configs."""

import pytest

from halfbyte import ArgumentError, CheckpointError, CheckpointWarning, Linear, UnsupportedError
from packers import assert_reads, awq, compressed, compressed_group, gptq, random_layer

LAYER = random_layer(32, 256, 4, 128)
AWQ, GPTQ, COMPRESSED = awq(LAYER), gptq(LAYER), compressed(LAYER)
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "data_type": "int"}
TENSORS = {
    "gemm": AWQ[0],
    "gemv": awq(LAYER, "gemv")[0],
    "v1": GPTQ[0],
    "v2": gptq(LAYER, "gptq_v2")[0],
    "compressed": COMPRESSED[0],
}


@pytest.mark.parametrize(
    ("layout", "config"),
    [
        ("gemm", {"quant_method": "awq"}),
        ("gemm", {"w_bit": 4, "q_group_size": 128, "version": "GEMM", "zero_point": True}),
        ("gemm", {"w_bit": 4, "q_group_size": 128}),
        ("gemm", {"Quant_Method": "AWQ", "bits": "4", "group_size": 128.0, "backend": "autoawq"}),
        ("gemm", {"quant_method": "awq", "zero_point": False, "provider": "auto-round"}),
        ("gemv", {"quant_method": "awq", "format": "gemv"}),
        ("gemv", {"quant_method": "awq", "format": "gemv", "version": "AWQLinearVersion.GEMV"}),
        ("v1", {"bits": 4}),
        ("v1", {"wbits": 4, "group_size": 128}),
        ("v1", {"w_bit": 4, "q_group_size": 128, "desc_act": "False"}),
        ("v1", {"quant_method": "GPTQ", "bits": 4, "pack_dtype": "torch.int32", "dynamic": None}),
        ("v2", {"method": "gptq", "bits": 4, "format": "GPTQ_V2"}),
        ("v2", {"quant_method": "gptq", "bits": 4, "version": "gptq_v2"}),
        ("v1", {"quant_method": "gptq", "bits": 4, "version": "0.7.1"}),
        ("v1", AUTO_ROUND),
        *[("v1", {**AUTO_ROUND, "packing_format": name}) for name in ("auto", "auto_round:gptq")],
        *[("v2", {**AUTO_ROUND, "packing_format": name}) for name in ("auto_round", "auto_round:gptqmodel")],
        ("v1", {**AUTO_ROUND, "backend": "auto_round:gptq:exllamav2"}),
        *[
            ("v2", {**AUTO_ROUND, "backend": name})
            for name in ("auto_round:exllamav2", "auto_round:tritonv2")
        ],
        *[
            ("gemm", {**AUTO_ROUND, "packing_format": name})
            for name in ("auto_round:auto_awq", "auto_round:awq")
        ],
        ("compressed", {"config_groups": {"W4A16_ASYM": ["Linear"]}, "format": "pack-quantized"}),
        (
            "compressed",
            {**COMPRESSED[1], "quant_method": "compressed_tensors", "sparsity_config": {"format": "dense"}},
        ),
    ],
)
def test_spellings(layout, config):
    assert_reads(TENSORS[layout], config, LAYER.weight())


@pytest.mark.parametrize("keys", [{"version": "llm-awq"}, {"version": "gemm", "backend": "llm-awq"}])
def test_llm_awq(keys):
    tensors, config = awq(LAYER, "gemv_fast")
    weight = Linear.from_checkpoint(tensors, config).dequantize()
    tensors["scaled_zeros"] = tensors.pop("qzeros")
    assert_reads(tensors, {**config, **keys}, weight)


def test_an_absent_group_size_may_mean_one_group():
    layer = random_layer(32, 256, 4, -1)
    assert_reads(gptq(layer)[0], {"bits": 4, "desc_act": True}, layer.weight())


def test_static_groups_need_no_g_idx():
    config = {**GPTQ[1], "desc_act": True, "static_groups": True}
    assert_reads({**GPTQ[0], "g_idx": None}, config, LAYER.weight())


def test_pack_dtype_is_checked_against_the_words():
    with pytest.warns(CheckpointWarning, match="pack_dtype is int16, but qweight holds int32"):
        assert_reads(GPTQ[0], {**GPTQ[1], "pack_dtype": "int16"}, LAYER.weight())


def with_group(weights=None, **keys):
    group = compressed_group(LAYER)
    group["weights"].update(weights or {})
    return {**COMPRESSED[1], "config_groups": {"group_0": {**group, **keys}}}


@pytest.mark.parametrize(
    ("config", "name"),
    [
        *[({"quant_method": name}, name) for name in ("fbgemm_fp8", "bitsandbytes", "hqq", "aqlm")],
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({**AWQ[1], "version": "Marlin"}, "marlin"),
        ({**AWQ[1], "bits": 3}, "3-bit AWQ"),
        *[({**GPTQ[1], "checkpoint_format": name}, name) for name in ("marlin", "bitblas", "gptq_p")],
        ({**GPTQ[1], "is_marlin_format": True}, "marlin"),
        ({**GPTQ[1], "bits": 6}, "6-bit"),
        ({**GPTQ[1], "dynamic": {"x": {"bits": 5}}}, "5-bit"),
        ({**GPTQ[1], "pack_dtype": "float16"}, "pack_dtype float16"),
        ({**AUTO_ROUND, "data_type": "mx_fp"}, "mx_fp"),
        ({**AUTO_ROUND, "act_bits": 8}, "act_bits 8"),
        ({**AUTO_ROUND, "packing_format": "auto_round:llm_compressor"}, "llm_compressor"),
        *[
            ({**COMPRESSED[1], "format": name}, name)
            for name in ("int-quantized", "float-quantized", "marlin-24")
        ],
        ({**with_group(format="nvfp4-pack-quantized"), "format": "mixed-precision"}, "nvfp4"),
        ({**COMPRESSED[1], "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({**COMPRESSED[1], "transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ({**COMPRESSED[1], "config_groups": {"MXFP8": ["Linear"]}}, "MXFP8"),
        (with_group(input_activations={"num_bits": 8}), "input_activations"),
        (with_group({"type": "float"}), "type float"),
        (with_group({"strategy": "block"}), "strategy block"),
    ],
)
def test_everything_else_is_refused_by_name(config, name):
    with pytest.raises(UnsupportedError, match=name):
        Linear.from_checkpoint({}, config)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "quant_method is missing"),
        ({"quant_method": "gptq"}, "bits is missing"),
        ({**GPTQ[1], "bits": 4.5}, "bits: expected an integer, found 4.5"),
        ({**GPTQ[1], "bits": True}, "bits: expected an integer, found True"),
        ({**GPTQ[1], "group_size": 10**30}, "group_size: expected an integer"),
        ({**GPTQ[1], "group_size": 0}, "group_size: expected -1 or at least 1, found 0"),
        ({**GPTQ[1], "group_size": 64}, r"scales: expected shape \[4, 32\], found \[2, 32\]"),
        ({**GPTQ[1], "bits": 8}, "read as 8-bit gptq v1: g_idx: expected shape"),
        ({**GPTQ[1], "wbits": 8}, "bits is 4 in the config, but wbits is 8"),
        ({**GPTQ[1], "sym": "maybe"}, "sym: expected true or false"),
        ({**GPTQ[1], "dynamic": ["x"]}, "dynamic: expected an object"),
        ({**GPTQ[1], "dynamic": {"(": {}}}, "dynamic: '\\(' is not a regular expression"),
        (COMPRESSED[1], "has qweight, but the config says compressed-tensors"),
        (AWQ[1], "read as 4-bit awq gemm: scales: expected shape"),
    ],
)
def test_bad_configs(config, message):
    with pytest.raises(CheckpointError, match=message):
        Linear.from_checkpoint(GPTQ[0], config)


def assert_scheme(packer, config, name, bits, group_size):
    layer = random_layer(32, 256, bits, group_size)
    assert_reads(packer(layer)[0], config, layer.weight(), name=name)


def test_gptq_dynamic():
    rules = {r"+:.*\.mlp\.": {"bits": 8}, r".*\.up_proj": {"group_size": 32}, "layers": {"bits": 2}}
    config = {**GPTQ[1], "dynamic": {**rules, r"-:.*\.7\.mlp": {}}}
    assert_scheme(gptq, config, "model.layers.0.mlp.up_proj", 8, 128)  # The first match wins.
    assert_scheme(gptq, config, "model.layers.0.moe.up_proj", 4, 32)
    assert_scheme(gptq, config, "model.layers.0.self_attn.q_proj", 4, 128)  # Matching starts at the start.
    assert_scheme(gptq, config, None, 4, 128)
    with pytest.warns(
        CheckpointWarning, match="7.mlp.up_proj: stored quantized, though the config excludes it"
    ):
        assert_scheme(gptq, config, "model.layers.7.mlp.up_proj", 8, 128)


def test_auto_round_extra_config():
    extra = {
        r"layers\.\d\.mlp": {"group_size": 32},
        "model.layers.1.mlp.gate": {"bits": 8},
        "a.b": {"bits": 16},
    }
    config = {**AUTO_ROUND, "extra_config": extra, "block_name_to_quantize": "model.layers, model.more"}
    assert_scheme(gptq, config, "model.layers.1.mlp.gate", 8, 128)
    assert_scheme(gptq, config, "model.layers.1.mlp.gate_proj", 4, 32)  # A plain name is not a pattern.
    assert_scheme(gptq, config, "model.more.0.q_proj", 4, 128)
    for name in ("a.b", "visual.blocks.0.qkv"):
        with pytest.warns(CheckpointWarning, match="config excludes it"):
            assert_scheme(gptq, config, name, 4, 128)


def test_compressed_targets():
    targets = {"Linear": (4, 128), "re:.*up_proj": (4, 64), "re:.*mlp": (8, 128), "a.mlp.up_proj": (4, 32)}
    groups = {
        target: compressed_group(random_layer(8, 256, *scheme), [target])
        for target, scheme in targets.items()
    }
    config = {**COMPRESSED[1], "format": "mixed-precision", "config_groups": groups, "ignore": ["re:c"]}
    assert_scheme(compressed, config, "a.mlp.up_proj", 4, 32)
    assert_scheme(compressed, config, "b.mlp.up_proj", 8, 128)
    assert_scheme(compressed, config, "b.moe.up_proj", 4, 64)
    assert_scheme(compressed, config, "b.q_proj", 4, 128)
    with pytest.warns(CheckpointWarning, match="config excludes it"):
        assert_scheme(compressed, config, "c.q_proj", 4, 128)
    with pytest.raises(CheckpointError, match="no entry of config_groups targets it"):
        assert_scheme(compressed, config, "model.embed_tokens", 4, 128)
    with pytest.raises(ArgumentError, match="name: expected the module's name"):
        assert_scheme(compressed, config, None, 4, 128)

"""What each rank of test_tensor_parallel.py runs. The argument is a folder for its files."""

import os
import runpy
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from tiny_models import write_reciting_model, write_tokenizer
from torch import distributed
from twin_models import dense_model, error, logits, scale_activations, token_ids, write_twins

import halfbyte
import packers
from halfbyte.torch import ColumnParallelLinear, Experts, Linear, RowParallelLinear
from halfbyte.transformers import Cache, load, quantize

EXACT = 1e-4


def check_layers(rank):
    x = torch.randn(2, 3, 320, generator=torch.Generator().manual_seed(0))
    bias = torch.linspace(-1, 1, 48)
    outputs, inputs = slice(24 * rank, 24 * rank + 24), slice(160 * rank, 160 * rank + 160)
    for options in ({}, {"group_size": 128}, {"group_size": -1}, {"group_size": 64, "shuffled": True}):
        stored = packers.random_layer(48, 320, **options)
        tensors, config = packers.gptq(stored)
        dense = torch.nn.Linear(320, 48).requires_grad_(False)
        dense.load_state_dict({"weight": torch.from_numpy(stored.weight()), "bias": bias})
        quantized = Linear.from_checkpoint({**tensors, "bias": bias}, config, activations="float")
        for layer in (quantized, dense):
            assert error(ColumnParallelLinear(layer)(x), dense(x)[..., outputs]) < EXACT
            assert error(ColumnParallelLinear(layer, gather_output=True)(x), dense(x)) < EXACT
            assert error(RowParallelLinear(layer)(x[..., inputs]), dense(x)) < EXACT
            assert error(RowParallelLinear(layer, split_input=True)(x), dense(x)) < EXACT
        assert torch.equal(RowParallelLinear(quantized).shard.dequantize(), dense.weight[:, inputs])
    with pytest.raises(halfbyte.ArgumentError, match="expected a multiple of 2 outputs, found 3"):
        ColumnParallelLinear(torch.nn.Linear(4, 3))


def packed_bytes(model):
    return sum(layer.nbytes for layer in model.modules() if isinstance(layer, Linear | Experts))


def write_models(folder):
    scaled = write_twins(folder / "starcoder2", dense_model("starcoder2"), packers.awq)
    scale_activations(*scaled, "act", "c_proj")
    return {"starcoder2": scaled} | {
        name: write_twins(folder / name, dense_model(name, **changes), pattern=pattern, shuffled=True)
        for name, changes, pattern in [
            ("qwen2", {"tie_word_embeddings": True}, "proj"),
            ("qwen3", {}, r"layers\.0\.|lm_head"),  # Its second layer stays dense.
            ("phi3", {"vocab_size": 97}, "proj"),
            ("mixtral", {}, r"\.\d+\."),
            ("llama", {"num_key_value_heads": 1}, "proj"),
            ("gpt2", {}, r"\.\d+\."),
        ]
    }


def check_models(twins):
    with pytest.raises(halfbyte.ArgumentError, match="a divisor of the 1 KV heads"):
        load(twins.pop("llama")[0], tensor_parallel=True)
    with pytest.raises(halfbyte.UnsupportedError, match="no plan for a GPT2LMHeadModel"):
        load(twins.pop("gpt2")[0], tensor_parallel=True)

    ids = token_ids(2, 9)
    for name, (path, dense) in twins.items():
        model = load(path, activations="float", tensor_parallel=True)
        assert error(logits(model, ids), logits(dense, ids)) < EXACT, name
        assert packed_bytes(model) < 0.85 * packed_bytes(load(path)), name
        found = model.generate(ids, max_new_tokens=4, past_key_values=Cache(model, None, None))
        assert torch.equal(found, dense.generate(ids, max_new_tokens=4)), name
        with pytest.raises(ValueError, match="not serializable"):
            model.save_pretrained(path / "saved")


def run_example(folder):
    """It starts the process group, which is kept for the other checks."""
    write_reciting_model(folder, "Paul", eos_token_id=257)
    write_tokenizer(folder, eos_token="</s>")
    quantize(transformers.AutoModelForCausalLM.from_pretrained(folder), "int8").save_pretrained(
        folder / "int8"
    )
    write_tokenizer(folder / "int8", eos_token="</s>")
    example = str(Path(__file__).parents[3] / "examples/tensor_parallel.py")
    with (
        patch("sys.argv", [example, str(folder / "int8")]),
        patch.object(distributed, "destroy_process_group"),
    ):
        runpy.run_path(example)


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    own = Path(sys.argv[1], str(rank))
    twins = write_models(own)  # Once there is a group, only rank 0 would write.
    run_example(own / "example")
    check_layers(rank)
    check_models(twins)
    Path(sys.argv[1], f"passed-{rank}").touch()
    distributed.destroy_process_group()

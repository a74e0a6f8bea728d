"""Tiny models and files under the names that the manual's snippets give to real ones.

A local folder comes before a Hub model of the same name, so the snippets run as they are printed. Each
generator prepares the current folder for some of them, and yields the variables that they take as given.
"""

import shutil
from functools import partial, partialmethod
from pathlib import Path

import pytest
import tiny_models
import tiny_rwkv

from halfbyte.quantization import quantize

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
RWKV = "BlinkDL/rwkv7-g1/rwkv7-g1d-0.1b-20260129-ctx8192.pth"
FLUX = "black-forest-labs/FLUX.1-dev"


def write_language_models():
    decoder, rwkv = Path(DECODER), Path(RWKV)
    decoder.mkdir(parents=True)
    config = tiny_models.tiny_config(num_hidden_layers=1, intermediate_size=128, dtype="float16")
    tiny_models.write_model(decoder, config)
    tiny_models.write_tokenizer(decoder, tokenizer_class="PreTrainedTokenizerFast")
    rwkv.parent.mkdir(parents=True)
    tiny_rwkv.write_vocabulary(rwkv.parent)
    tiny_rwkv.write_pth(rwkv, tiny_rwkv.reciting_tensors([*b"Hi!"]))
    for name in ("sample.txt", "other.txt", "devil.txt"):
        Path(name).write_text(" ".join(f"{name} has line {number}." for number in range(40)))


def torch_alone(patch, device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    if device == "cpu":  # Inductor would spend its time in the C++ compiler.
        usual, tracing = torch.compile, {"backend": "eager", "mode": None}
        patch.setattr(torch, "compile", lambda *model, **options: usual(*model, **options | tracing))
    yield {}


def quantized_folder(patch, device):
    pytest.importorskip("torch")
    pytest.importorskip("accelerate")
    patch.setattr("transformers.CompileConfig._compile_all_devices", True)
    quantize(DECODER, "quantized", method="rtn", device="cpu")
    yield {"folder": "quantized"}


def adapters(patch, device):
    peft = pytest.importorskip("peft")
    from transformers import AutoModelForCausalLM

    for name in ("first", "second"):
        config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
        peft.get_peft_model(AutoModelForCausalLM.from_pretrained(DECODER), config).save_pretrained(name)
    yield {"first_folder": "first", "second_folder": "second"}


def one_question_of_arc(patch, device):
    evaluator = pytest.importorskip("lm_eval.evaluator")
    import datasets
    import lm_eval.tasks

    choices = {"label": ["A", "B"], "text": ["Blue", "Red"]}
    rows = datasets.Dataset.from_list([{"question": "The sky?", "choices": choices, "answerKey": "A"}])
    splits = datasets.DatasetDict(dict.fromkeys(("train", "validation", "test"), rows))
    patch.setattr(datasets, "load_dataset", lambda *_, **__: splits)
    # It would read thousands of other tasks' files first.
    arc = str(Path(lm_eval.tasks.__file__).with_name("arc"))
    patch.setattr(
        evaluator, "TaskManager", partial(evaluator.TaskManager, include_path=arc, include_defaults=False)
    )
    yield {}


def one_rank(patch, device):
    torch = pytest.importorskip("torch")
    patch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield {"up": torch.nn.Linear(8, 16), "down": torch.nn.Linear(16, 8), "device": device}
    torch.distributed.destroy_process_group()


def image_models(patch, device):
    torch, diffusers = pytest.importorskip("torch"), pytest.importorskip("diffusers")
    pytest.importorskip("peft")
    import flux_models
    import test_diffusers_lite as lite
    import transformers
    from diffusers.quantizers import auto
    from image_models import random_lora
    from safetensors.torch import save_file

    tokenizer = transformers.AutoTokenizer.from_pretrained(DECODER, pad_token="</s>", model_max_length=32)
    text = {"vocab_size": 272, "num_hidden_layers": 1, "num_attention_heads": 1, "eos_token_id": 257}
    clip = transformers.CLIPTextConfig(**text, hidden_size=8, intermediate_size=8, bos_token_id=256)
    t5 = transformers.T5Config(vocab_size=272, d_model=24, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
    dense = flux_models.stock_model()
    diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2, shift_factor=0.0),
        transformers.CLIPTextModel(clip),
        tokenizer,
        transformers.T5EncoderModel(t5),
        tokenizer,
        dense,
    ).to(torch.bfloat16).save_pretrained(FLUX)
    small = {"height": 8, "width": 8, "num_inference_steps": 1, "max_sequence_length": 8}
    patch.setattr(diffusers.FluxPipeline, "__call__", partialmethod(diffusers.FluxPipeline.__call__, **small))

    flux_models.write_checkpoint(
        "svdq-int4_r32-flux.1-dev.safetensors", flux_models.random_checkpoint("int4")[0]
    )
    save_file(random_lora(dense.state_dict(), [lite.TO_Q]), "watercolor.safetensors")
    shutil.copytree(FLUX, "lite")
    lite.write(Path("lite/transformer"), *lite.checkpoint(lite.FLUX)[:2])
    for table in (auto.AUTO_QUANTIZER_MAPPING, auto.AUTO_QUANTIZATION_CONFIG_MAPPING):
        patch.setitem(table, "nunchaku_lite", table["nunchaku_lite"])  # So that `register` is undone.
    yield {"folder_or_hub_id": "lite"}


# What a snippet needs if it has this text.
STAND_INS = {
    "torch": torch_alone,
    "compat import awq": torch_alone,
    "import CompileConfig": torch_alone,
    "transformers": quantized_folder,
    "peft": adapters,
    "lm_eval": one_question_of_arc,
    "ParallelLinear": one_rank,
    "diffusers": image_models,
}

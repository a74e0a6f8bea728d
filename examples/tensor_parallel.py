"""Generates from a quantized checkpoint that is divided among processes: one for each GPU, or on the CPU.

torchrun --nproc-per-node 2 examples/tensor_parallel.py QUANTIZED_MODEL
"""

import os
import sys

import torch
from torch import distributed
from transformers import AutoTokenizer

from halfbyte.transformers import load

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu"
if on_gpus:
    torch.cuda.set_device(device)
distributed.init_process_group("nccl" if on_gpus else "gloo")

model = load(sys.argv[1], device=device, tensor_parallel=True)
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
inputs = tokenizer("The capital of France is", return_tensors="pt").to(device)
tokens = model.generate(**inputs, max_new_tokens=8, do_sample=False)
if distributed.get_rank() == 0:
    print(tokenizer.decode(tokens[0], skip_special_tokens=True))
distributed.destroy_process_group()

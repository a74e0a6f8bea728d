"""Quantizes a Transformers model, saves and loads it, and generates with an 8-bit KV cache.

python examples/transformers_model.py [DENSE_MODEL [OUTPUT_FOLDER]]
"""

import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from halfbyte.transformers import Cache, load, quantize

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)

with tempfile.TemporaryDirectory() as scratch:
    folder = sys.argv[2] if len(sys.argv) > 2 else scratch
    quantize(AutoModelForCausalLM.from_pretrained(name), "int8").save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    # Any AWQ, GPTQ or compressed-tensors checkpoint loads in this way.
    model = load(folder, device="cuda" if torch.cuda.is_available() else "cpu")
    inputs = tokenizer("The capital of France is", return_tensors="pt").to(model.device)
    tokens = model.generate(**inputs, max_new_tokens=8, num_beams=2, cache=Cache(model))
    print(tokenizer.decode(tokens[0], skip_special_tokens=True))

"""The time that an eager call of a layer takes on the host: that of a layer too small to matter."""

import argparse
import timeit
from functools import partial

import torch

from halfbyte.torch import Linear

CALLS = 200
ROUNDS = 500


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = torch.device(parser.parse_args().device)
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    # A round starts with an empty queue, and is too short to fill it.
    wait = (lambda: None) if device.type == "cpu" else partial(torch.cuda.synchronize, device)
    tensors = {
        "qweight": torch.zeros(32, 2, dtype=torch.int32),
        "qzeros": torch.zeros(1, 2, dtype=torch.int32),
        "scales": torch.ones(1, 16, dtype=torch.float16),
    }
    layer = Linear.from_checkpoint(tensors, {"quant_method": "awq", "group_size": 32}).to(device)
    dense = torch.nn.Linear(32, 16, bias=False, device=device, dtype=dtype)
    x = torch.ones(1, 1, 32, device=device, dtype=dtype)
    operator, handle = torch.ops.halfbyte.linear.default, layer.handle
    calls = {
        "halfbyte.torch.Linear": lambda: layer(x),
        "torch.ops.halfbyte.linear": lambda: operator(x, handle, 16),
        "torch.nn.Linear": lambda: dense(x),
    }
    print(f"{'microseconds a call':28}{'no_grad':>10}{'inference_mode':>16}")
    for name, call in calls.items():
        times = []
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                times.append(min(timeit.repeat(call, wait, number=CALLS, repeat=ROUNDS)) / CALLS * 1e6)
        print(f"{name:28}{times[0]:10.1f}{times[1]:16.1f}")


if __name__ == "__main__":
    main()

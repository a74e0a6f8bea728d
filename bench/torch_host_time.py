"""The time that an eager call of a layer takes on the host: that of a layer too small to matter, on the CPU.

python bench/torch_host_time.py
"""

import timeit

import torch

from halfbyte.torch import Linear

CALLS = 200
ROUNDS = 500


def main() -> None:
    tensors = {
        "qweight": torch.zeros(32, 2, dtype=torch.int32),
        "qzeros": torch.zeros(1, 2, dtype=torch.int32),
        "scales": torch.ones(1, 16, dtype=torch.float16),
    }
    layer = Linear.from_checkpoint(tensors, {"quant_method": "awq", "group_size": 32})
    dense = torch.nn.Linear(32, 16, bias=False)
    x, operator, handle = torch.ones(1, 1, 32), torch.ops.halfbyte.linear.default, layer.handle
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
                times.append(min(timeit.repeat(call, number=CALLS, repeat=ROUNDS)) / CALLS * 1e6)
        print(f"{name:28}{times[0]:10.1f}{times[1]:16.1f}")


if __name__ == "__main__":
    main()

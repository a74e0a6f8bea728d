"""An AWQ layer inside a PyTorch model: moved, compiled and saved like any other."""

import torch

from halfbyte.torch import Linear

tensors = {  # 256 inputs and 64 outputs, under their on-disk names.
    "qweight": torch.randint(0, 2**31, (256, 8), dtype=torch.int32),
    "qzeros": torch.randint(0, 2**31, (2, 8), dtype=torch.int32),
    "scales": torch.full((2, 64), 0.01, dtype=torch.float16),
}
layer = Linear.from_checkpoint(tensors, {"quant_method": "awq", "bits": 4, "group_size": 128})

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(layer, torch.nn.ReLU()).to(device)
x = torch.randn(3, 256, dtype=torch.float16, device=device)

compiled = torch.compile(model, fullgraph=True, backend="aot_eager")  # Any backend will do.
assert torch.equal(compiled(x), model(x))
print(f"{layer} runs {layer.kernel(rows=3)}, and its state is {', '.join(model.state_dict())}.")

"""Code that was written for AutoAWQ's extension, after one changed import."""

import torch

from halfbyte.compat import awq as awq_v2_ext

awq_v2_ext.freeze()  # Optional: these weights never change, so calls need not compare them.

device = "cuda" if torch.cuda.is_available() else "cpu"
n, k = 128, 1024

# In the `gemv_fast` layout. Every weight is 3 * 0.5 - 1.
qweight = torch.full((n // 4, k), 0x3333, dtype=torch.int16, device=device)
scales = torch.full((8, n), 0.5, dtype=torch.float16, device=device)
offsets = torch.full((8, n), -1.0, dtype=torch.float16, device=device)

x = torch.ones(1, 1, k, dtype=torch.float16, device=device)
y = awq_v2_ext.gemv_forward_cuda_decode(x, qweight, scales, offsets, 1, n, k, 128)  # Packs the weights.
assert torch.equal(y, awq_v2_ext.gemm_forward_cuda_prefill(x, qweight, scales, offsets))  # Finds them packed.
print(f"Each output is {y.unique().item():g}.")

"""halfbyte's layers as PyTorch modules. Importing this also registers the operators `torch.ops.halfbyte`."""

from halfbyte.torch import _first_pickles, _vecquant  # noqa: F401
from halfbyte.torch._experts import Experts
from halfbyte.torch._linear import Linear
from halfbyte.torch._parallel import ColumnParallelLinear, RowParallelLinear
from halfbyte.torch._svdq import SvdqLinear

__all__ = ["ColumnParallelLinear", "Experts", "Linear", "RowParallelLinear", "SvdqLinear"]

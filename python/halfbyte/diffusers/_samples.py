"""Rows that a model's layers are given while it runs."""

from collections.abc import Callable, Iterable
from typing import Any

import torch


class _Reservoir:
    """An even sample of all the rows that a layer sees: those that draw the lowest numbers stay."""

    def __init__(self, size: int) -> None:
        self.rows: torch.Tensor | None = None
        self._size = size
        self._draws = torch.empty(0)
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        new = arguments[0].detach().flatten(0, -2)
        held = len(self._draws)
        draws = torch.cat((self._draws, torch.rand(len(new), generator=self._generator)))
        kept = draws.argsort()[: self._size].sort().values
        rows = new[(kept[kept >= held] - held).to(new.device)].cpu()
        self.rows = rows if self.rows is None else torch.cat((self.rows[kept[kept < held]], rows))
        self._draws = draws[kept]


def collect_inputs(
    model: torch.nn.Module, names: Iterable[str], run: Callable[[], object], size: int
) -> dict[str, torch.Tensor]:
    """Up to `size` input rows, on the CPU, of each named module that `run` calls."""
    reservoirs = {name: _Reservoir(size) for name in names}
    hooks = [model.get_submodule(name).register_forward_pre_hook(hook) for name, hook in reservoirs.items()]
    try:
        with torch.no_grad():
            run()
    finally:
        for hook in hooks:
            hook.remove()
    return {name: reservoir.rows for name, reservoir in reservoirs.items() if reservoir.rows is not None}

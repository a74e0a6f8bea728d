"""How Transformers holds a block's experts: one module, with a 3-D parameter for each projection."""

from typing import Any

import torch

from halfbyte._experts import Activation
from halfbyte._models.stacks import PARTS

LLAMA4 = "Llama4TextExperts"  # It predates the interface that the others share.

_ROUTERS = ("gate", "router")
_USUAL_TOP_K = 8


class Stack:
    """What such a module computes. Each expert is `down(activate(first(x)))`.

    The rows of `first` are the gate's and the up projection's, in two halves or `interleaved`. Without a gate
    they are only the latter.
    """

    def __init__(self, module: Any, block: torch.nn.Module) -> None:
        self.module = module
        self.prerouted = type(module).__name__ == LLAMA4
        self.gated = bool(getattr(module, "has_gate", True))
        self.transposed = bool(getattr(module, "is_transposed", True))
        self.interleaved = self.gated and not getattr(module, "is_concatenated", True)
        self.biased = bool(getattr(module, "has_bias", False))
        self.normed = bool(getattr(module, "has_post_expert_norm", False))
        self.parameters = _projections(module)
        self.roles = PARTS if self.gated else PARTS[1:]
        down = module.down_proj.mT if self.transposed else module.down_proj
        self.count, self.hidden, self.inner = down.shape
        self.dtype = down.dtype

        known = [getattr(part, "top_k", None) for part in (*block.children(), block)]
        known.append(getattr(getattr(module, "config", None), "top_k_experts", None))
        self.top_k = 1 if self.prerouted else next((k for k in known if isinstance(k, int)), _USUAL_TOP_K)

    def shape(self, role: str) -> tuple[int, int]:
        """The outputs and inputs of one expert's `gate_proj`, `up_proj`, `gate_up_proj` or `down_proj`."""
        if role == "down_proj":
            return self.hidden, self.inner
        return self.inner * (2 if role == "gate_up_proj" else 1), self.hidden

    def join(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        """Along the last axis, in the order of the rows of `first`."""
        return torch.stack((gate, up), -1).flatten(-2) if self.interleaved else torch.cat((gate, up), -1)

    def expert(self, number: int) -> dict[str, tuple[torch.Tensor, torch.Tensor | None]]:
        """The dense weight [outputs, inputs] and the bias of each layer in `roles`."""
        halves = (slice(0, None, 2), slice(1, None, 2))
        if not self.interleaved:
            halves = slice(self.inner), slice(self.inner, None)
        first, down = self.parameters
        places = [(first, rows) for rows in (halves if self.gated else [slice(None)])] + [(down, slice(None))]
        layers = {}
        for role, (name, rows) in zip(self.roles, places, strict=True):
            weight = getattr(self.module, name)[number]
            bias = getattr(self.module, f"{name}_bias")[number, rows] if self.biased else None
            layers[role] = (weight.T if self.transposed else weight)[rows], bias
        return layers

    def activate(self, first: torch.Tensor) -> torch.Tensor:
        if self.prerouted:
            gate, up = first.chunk(2, -1)
            return self.module.act_fn(gate) * up
        return self.module._apply_gate(first) if self.gated else self.module.act_fn(first)

    def known_activation(self) -> Activation | None:
        """The activation, if the grouped kernel has it.

        It is tried out, since many classes spell it their own way. Large values show any clamp.
        """
        if not self.gated or self.normed or any(child.state_dict() for child in self.module.children()):
            return None
        sizes = torch.logspace(-2, 5, 22, device="cpu", dtype=torch.float32)
        gate, up = torch.cartesian_prod(*[torch.cat((sizes, -sizes))] * 2).T[:, None]
        known = {
            Activation("swiglu"): torch.nn.functional.silu(gate) * up,
            Activation("geglu_tanh"): torch.nn.functional.gelu(gate, approximate="tanh") * up,
        }
        limit = getattr(self.module, "limit", None)
        if isinstance(limit, int | float) and 0 < limit < 2.0**127:
            low, clamped = gate.clamp(max=limit), up.clamp(-limit, limit)
            known[Activation("clamped_swiglu", limit)] = low * (1.702 * low).sigmoid() * (clamped + 1)
        found = self.activate(self.join(gate, up))
        return next(
            (key for key, out in known.items() if torch.allclose(found, out, rtol=1e-5, atol=1e-6)), None
        )


def find_stacks(model: torch.nn.Module) -> dict[str, Stack]:
    """By their names. A module with any other tensor than its projections and their biases is left out."""
    stacks = {}
    for name, module in model.named_modules():
        if hasattr(module, "is_concatenated") or type(module).__name__ == LLAMA4:
            weights = _projections(module)
            biases = [f"{weight}_bias" for weight in weights if getattr(module, "has_bias", False)]
            if {*module._parameters, *module._buffers} == {*weights, *biases}:
                stacks[name] = Stack(module, model.get_submodule(name.rpartition(".")[0]))
    return stacks


def find_routers(model: torch.nn.Module, stacks: dict[str, Stack]) -> set[str]:
    """The modules with a weight matrix in the `gate` or `router` beside each stack."""
    routers = set()
    for name in stacks:
        block = name.rpartition(".")[0]
        for child, router in model.get_submodule(block).named_children():
            for part, module in router.named_modules(prefix=f"{block}.{child}") if child in _ROUTERS else ():
                if getattr(getattr(module, "weight", None), "ndim", 0) == 2:
                    routers.add(part)
    return routers


def _projections(module: torch.nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"

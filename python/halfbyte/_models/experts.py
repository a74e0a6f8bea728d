"""What the configs of mixtures of experts share."""

from halfbyte import _core
from halfbyte._errors import CheckpointError
from halfbyte._models.architecture import projections
from halfbyte._models.config_keys import Keys
from halfbyte._models.stacks import PARTS

COUNT_KEYS = ("num_experts", "num_local_experts")


def size_or_default(keys: Keys, key: str) -> int:
    """Transformers is asked only if the key is absent, as importing it takes seconds."""
    return keys.size(key, None if key in keys.values else keys.default(key))


def expert_count(keys: Keys, default_key: str) -> int:
    """Transformers takes it under two names."""
    counts = {keys.size(key) for key in COUNT_KEYS if key in keys.values}
    if len(counts) > 1:
        raise CheckpointError(
            f"num_experts and num_local_experts: expected one number, found {sorted(counts)}"
        )
    return counts.pop() if counts else size_or_default(keys, default_key)


def use_experts(
    mlp: _core.MlpSpec,
    keys: Keys,
    experts: int,
    block: str,
    router: str = "gate",
    parts: tuple[str, str, str] = PARTS,
    top_k: str = "num_experts_per_tok",
) -> None:
    """Makes it a mixture without biases. `parts` names an expert's gate, up and down projections."""
    mlp.experts = experts
    mlp.top_k = size_or_default(keys, top_k)
    mlp.router.name = f"{block}.{router}"
    for linear, part in zip(projections(mlp), parts, strict=True):
        linear.name, linear.bias = f"{block}.experts.{{}}.{part}", False

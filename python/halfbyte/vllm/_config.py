"""The quantization method "halfbyte", and the entry point that registers it."""

from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import vllm
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from halfbyte._errors import UnsupportedError

NAME = "halfbyte"
VLLM_RELEASE = "0.36"


def register() -> None:
    """vLLM calls this in each of its processes, whatever the model. So the layers are imported only later."""
    register_quantization_config(NAME)(HalfbyteConfig)


class HalfbyteConfig(QuantizationConfig):
    """It reads the checkpoint's configs itself, since vLLM rewrites them and leaves out the side files."""

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return NAME if user_quant == NAME else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "HalfbyteConfig":
        return cls()

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @staticmethod
    def get_checkpoint_weight_mapper() -> Any:
        """The usual one drops `g_idx`."""
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper()

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        from vllm.platforms import current_platform

        return [torch.bfloat16, torch.float16, *([torch.float32] if current_platform.is_cpu() else [])]

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        from vllm.transformers_utils.config import get_safetensors_params_metadata

        from halfbyte.vllm._stored import StoredModel

        if not vllm.__version__.startswith(f"{VLLM_RELEASE}."):
            message = "halfbyte is tested with vLLM %s, not with %s"
            init_logger(f"vllm.{NAME}").warning_once(message, VLLM_RELEASE, vllm.__version__)
        folder = Path(model_name)
        if not folder.is_dir():
            folder = Path(
                huggingface_hub.snapshot_download(model_name, revision=revision, allow_patterns="*.json")
            )
        headers = get_safetensors_params_metadata(model_name, revision=revision)
        codes = {name: entry["dtype"] for name, entry in headers.items() if name != "__metadata__"}
        self._stored = StoredModel(folder, codes)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self._stored.rename(hf_to_vllm_mapper.map_name)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        """vLLM keeps the layers that are stored dense."""
        from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
        from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

        from halfbyte.vllm._experts import HalfbyteMoEMethod
        from halfbyte.vllm._linear import HalfbyteLinearMethod

        stored, activations = self._stored, _activations()
        if isinstance(layer, LinearBase):
            parts = stored.parts(prefix, self.packed_modules_mapping)
            # A layer whose name the headers lack may be either, and halfbyte's method takes both.
            dense = all(part.members and not part.quantized for part in parts)
            return (
                UnquantizedLinearMethod()
                if dense
                else HalfbyteLinearMethod(stored, prefix, parts, activations)
            )
        if isinstance(layer, RoutedExperts):
            modules = stored.within(prefix)
            dense = bool(modules) and not any(module.quantized for module in modules)
            return None if dense else HalfbyteMoEMethod(stored, prefix, layer, activations)
        if isinstance(layer, VocabParallelEmbedding) and (module := stored.module(prefix)).quantized:
            if not isinstance(layer, ParallelLMHead):
                raise UnsupportedError(f"{module.name}: a quantized embedding is not supported under vLLM")
            return HalfbyteLinearMethod(stored, prefix, [module], activations)
        if isinstance(layer, AttentionLayerBase) and stored.has_cache_scales:
            return BaseKVCacheMethod(self)
        return None


def _activations() -> Any:
    """From `--additional-config`. It is checked where it is used."""
    from vllm.config import get_current_vllm_config

    settings = get_current_vllm_config().additional_config
    return settings.get(f"{NAME}_activations", "auto") if isinstance(settings, dict) else "auto"

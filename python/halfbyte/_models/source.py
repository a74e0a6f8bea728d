"""A decoder's checkpoint together with the options that it is to be loaded with."""

import re
import warnings
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfbyte import _core
from halfbyte._arguments import FLOAT_TYPES, whole_number
from halfbyte._errors import ArgumentError, CheckpointError, CheckpointWarning, UnsupportedError
from halfbyte._formats import Checkpoint
from halfbyte._formats.files import first_of, naming, optional_json
from halfbyte._models.architecture import projections
from halfbyte._models.config import decoder_config, end_token_ids, gpu_dtype, is_multimodal, with_text_config
from halfbyte._models.options import Progress
from halfbyte._models.stacks import unstack, unstack_gpt_oss
from halfbyte._models.text_model import OTHER_PARTS
from halfbyte._text.tokenizer import Tokenizer, has_vocabulary

# Rotary tables follow from the config, and the scales of a `kv_cache_scheme` are for another engine's cache.
_IGNORED = re.compile(r"\.rotary_emb\.|\.self_attn\.[kv]_(scale|zero_point)$")


class DecoderSource:
    """Opening it checks that the config, the names of the tensors and the options agree."""

    missing_tokenizer = "no tokenizer.json"

    def __init__(
        self,
        folder: Path,
        options: _core.ModelOptions,
        max_context: int | None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        """A `checkpoint` stands in for the folder's config and tensors."""
        self.path = folder
        self.checkpoint = checkpoint or Checkpoint(folder)
        with naming(folder):
            self.config = decoder_config(self.checkpoint.config, self.checkpoint.tensors)
        self.model_type = str(self.checkpoint.config["model_type"]).lower()
        self.is_multimodal = is_multimodal(self.checkpoint.config)
        if max_context is not None:
            self.config.max_context = whole_number("max_context", max_context, 1, self.config.max_context)

        self.options = options
        self.dtype = options.dtype or (
            gpu_dtype(self.checkpoint.config) if options.device.is_cuda else _core.DType.float32
        )
        options.dtype = self.dtype

        embedding, head = self.config.embedding, self.config.head
        # A quantized head cannot be the embedding, whatever the config says.
        if self._is_quantized(head):
            self.config.tied_head = False
        if self.config.tied_head and self._has_own_head():
            # Also for a quantized copy, whose other readers may go by the flag.
            self.config.tied_head = self.checkpoint.config["tie_word_embeddings"] = False
        if options.head_bits and self._is_quantized(embedding if self.config.tied_head else head):
            raise ArgumentError(f"head: that of {folder} is already quantized; leave this option out")
        # Of two tied tensors, writers may keep either name.
        tensors = self.checkpoint.tensors
        if (
            self.config.tied_head
            and f"{head}.weight" in tensors
            and not self.checkpoint.has_module(embedding)
        ):
            tensors[f"{embedding}.weight"] = tensors.pop(f"{head}.weight")
        mlps = (spec.side_mlp.mlp if spec.side_mlp else spec.mlp for spec in self.config.layer_specs)
        self.mixtures = [mlp for mlp in mlps if mlp.experts]
        self.has_stacks = self._unstack_experts()
        modules = _core.decoder_modules(self.config)
        self.projections = [part for group in modules.groups for part in group.parts]
        self.never_rounded = {
            part.name for group in modules.groups if group.is_router for part in group.parts
        }
        self.checkpoint.usually_dense |= self.never_rounded
        self._matrices = [part.name for part in self.projections]
        self._check_tensor_names(modules.vectors)
        if options.weight_bits and not all(self.checkpoint.describe(m).format.dense for m in self._matrices):
            raise ArgumentError(f"weights: {folder} is already quantized; leave this option out")
        self._end_tokens = self._read_end_tokens()

    def tokenizer(self) -> Tokenizer | None:
        if not has_vocabulary(self.path):
            return None
        try:
            return Tokenizer(self.path)
        except (CheckpointError, UnsupportedError) as error:
            if (self.path / "tokenizer.json").exists():
                raise
            # The other kinds need packages that someone who works on token ids may not have.
            self.missing_tokenizer = f"no tokenizer.json, and no other that loads ({error})"
            return None

    def end_tokens(self, tokenizer: object) -> set[int]:
        """Every token that one of the folder's files calls the end of a text."""
        own = tokenizer.end_token if isinstance(tokenizer, Tokenizer) else None
        return self._end_tokens if own is None else self._end_tokens | {own}

    def load(self, progress: Progress | None) -> _core.Engine:
        if self.is_multimodal:
            message = f"{self.path}: only the text model of this multimodal checkpoint is loaded"
            warnings.warn(message, CheckpointWarning, stacklevel=4)
        sizes = {part.name: part.out_features * part.in_features for part in self.projections}
        total = sum(sizes.values())
        done = 0
        biases: dict[str, NDArray[Any] | None] = {}

        def read(name: str) -> object:
            nonlocal done
            module, _, kind = name.rpartition(".")
            if module not in sizes:
                return self.checkpoint.tensor(name)
            if kind == "bias":
                bias = biases.pop(module)  # None also if it is all zeros, which the config may call for.
                return (
                    self.checkpoint.tensor(name) if bias is None and name in self.checkpoint.tensors else bias
                )
            if progress:
                progress(done, total)
            done += sizes[module]
            matrix, biases[module] = self.checkpoint.layer(module).stored_weights()
            return matrix

        try:
            engine = _core.load_decoder(self.config, read, self.options)
        except CheckpointError as error:
            if str(error).startswith(str(self.checkpoint.folder)):
                raise
            raise CheckpointError(f"{self.checkpoint.folder}: {error}") from None
        if progress:
            progress(total, total)
        return engine

    def plan(self) -> list[_core.PlannedLayer]:
        """The layers that `load` makes. It reads no codes and no dense weights."""
        ids: dict[Hashable, int] = {}
        formats = {}
        for module in self._matrices:
            stored = self.checkpoint.describe(module)
            formats[module] = _core.StoredFormat(stored.format, ids.setdefault(stored.inputs_key, len(ids)))
        with naming(self.checkpoint.folder):
            rows = _core.prefill_chunk(self.options)
            return _core.plan_decoder(self.config, self.options, formats.__getitem__, rows)

    def _unstack_experts(self) -> bool:
        found, tensors = False, self.checkpoint.tensors
        for mlp in self.mixtures:
            block = mlp.gate.name.partition("experts.{}")[0]
            parts = [linear.name.rpartition(".")[2] for linear in projections(mlp)]
            with naming(self.checkpoint.folder):
                if self.model_type == "gpt_oss":
                    found |= unstack_gpt_oss(tensors, block, mlp.experts)
                else:
                    found |= unstack(tensors, block, mlp.experts, self.checkpoint.method, parts)
        return found

    def _read_end_tokens(self) -> set[int]:
        found: set[int] = set()
        size = self.config.vocabulary_size
        own, generation = self.path / "config.json", self.path / "generation_config.json"
        configs = [(own, settings) for settings in with_text_config(self.checkpoint.config)]
        for path, settings in (*configs, (generation, optional_json(generation))):
            with naming(path):
                ids = end_token_ids(settings)
            if outside := [token for token in ids if not 0 <= token < size]:
                message = f"{path}: eos_token_id {outside[0]} is ignored, as the model has {size} tokens"
                warnings.warn(message, CheckpointWarning, stacklevel=5)
            found.update(ids)
        return found

    def _check_tensor_names(self, vectors: list[str]) -> None:
        folder, tensors = self.checkpoint.folder, self.checkpoint.tensors
        missing = [module for module in self._matrices if not self.checkpoint.has_module(module)]
        missing += [name for name in vectors if name not in tensors]
        if missing:
            raise CheckpointError(f"{folder}: no weights for {first_of(missing)}")
        for name in vectors:
            norm = tensors[name]
            axes, kind = (3, "three axes") if name.endswith(".conv1d.weight") else (1, "a vector")
            if norm.dtype not in FLOAT_TYPES or len(norm.shape) != axes:
                found = f"{norm.dtype} {list(norm.shape)}"
                raise CheckpointError(f"{norm.file}: {name}: expected {kind} of floats, found {found}")

        has_other_parts = self.is_multimodal or self.model_type.endswith("_text")
        known = {*self._matrices, *vectors, f"{self.config.head}.weight"}
        unused = [
            name
            for name in sorted(tensors)
            if name not in known and name.rpartition(".")[0] not in known and not _IGNORED.search(name)
            if not (has_other_parts and OTHER_PARTS.match(name))
        ]
        if unused:
            raise CheckpointError(f"{folder}: the model in config.json has no place for {first_of(unused)}")

    def _is_quantized(self, module: str) -> bool:
        return self.checkpoint.has_module(module) and not self.checkpoint.describe(module).format.dense

    def _has_own_head(self) -> bool:
        """Some writers store a tied head once more, and a merged fine-tune may keep the flag of its base."""
        if self._is_quantized(self.config.embedding):
            return self.checkpoint.has_module(self.config.head)
        names = [f"{module}.weight" for module in (self.config.head, self.config.embedding)]
        if not all(name in self.checkpoint.tensors for name in names):
            return False
        head, embedding = map(self.checkpoint.tensor, names)
        return not np.array_equal(head, embedding)

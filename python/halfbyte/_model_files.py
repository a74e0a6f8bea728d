"""Which files of a model folder are what, judged by their names."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

_TEMPLATE_FOLDER = "additional_chat_templates"

_WRITTEN = re.compile(
    r"config\.json|quantize_config\.json|model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json"
)
_WRITTEN_METHODS = ("awq", "gptq", "compressed-tensors", "mxfp4")

_USUAL_SIDE_FILE = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken|generation_config)\.json"
    r"|((video_)?preprocessor|processor)_config\.json"
    r"|(tokenizer|tiktoken|spiece)\.model(\.v\w+)?|(merges|vocab|rwkv_vocab_v\d+)\.txt"
    rf"|chat_template\.(jinja|json)|{_TEMPLATE_FOLDER}/[^/]+\.jinja|(LICEN[CS]E|NOTICE|USE_POLICY)(\.txt|\.md)?"
)
_OTHER_TOKENIZER_FILE = re.compile(
    r"tokenizer.*|.*(tokenizer|tokenization).*\.py|.*(vocab|tekken).*\.(json|txt)|chat_template\..*"
    r"|(.*sentencepiece|spm).*\.model|.*\.(tiktoken|spm|tokenizer)|bpe\.codes|dict\.txt"
    r"|(byte_maps|emoji|normalizer|word_pronunciation|word_shape)\.json"
)
_LICENCE = re.compile(
    r".*LICEN[CS]E.*|(NOTICE|COPYING|USE_POLICY).*|(?i:(.*[ _-])?(licen[cs]e|notice)(\.txt|\.md|\.pdf)?)"
)


def is_licence(name: str) -> bool:
    return "/" not in name and bool(_LICENCE.fullmatch(name))


def is_side_file(name: str) -> bool:
    """Whether it belongs to the tokenizer, processor, chat templates, generation settings or licence.

    `name` is a path within the folder.
    """
    if _USUAL_SIDE_FILE.fullmatch(name) or is_licence(name):
        return True
    return "/" not in name and bool(_OTHER_TOKENIZER_FILE.fullmatch(name))


def entries(folder: Path) -> dict[str, Path]:
    """By their paths within the folder. Only the folder of chat templates is entered."""
    found = {path.name: path for path in folder.iterdir()}
    templates = folder / _TEMPLATE_FOLDER
    if templates.is_dir():
        found |= {f"{_TEMPLATE_FOLDER}/{path.name}": path for path in templates.iterdir()}
    return dict(sorted(found.items()))


def unlike_quantize_output(folder: Path, sources: Iterable[Path]) -> str | None:
    """What shows that a folder holds more than, or something other than, a result of `quantize`.

    A side file with an unusual name counts as a copy only if one of the `sources` folders has it too.
    """
    copied = {name for source in sources for name in entries(source) if is_side_file(name)}
    for name, path in entries(folder).items():
        known = _WRITTEN.fullmatch(name) or _USUAL_SIDE_FILE.fullmatch(name) or name in copied
        if path.is_symlink() or not (path.is_dir() if name == _TEMPLATE_FOLDER else known and path.is_file()):
            return f"holds {name!r}, which quantize would not write"
    try:
        method = json.loads((folder / "config.json").read_bytes())["quantization_config"]["quant_method"]
    except (FileNotFoundError, ValueError, LookupError, TypeError, RecursionError):
        method = None
    return None if method in _WRITTEN_METHODS else "is no quantized model"

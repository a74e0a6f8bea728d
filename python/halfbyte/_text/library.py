"""Transformers, which knows the tokenizers, the chat templates and the defaults of configs."""

import functools
import logging
from typing import Any


@functools.cache
def transformers() -> Any:
    """Imported on first use, as that takes a second, and far longer where it goes on to import PyTorch."""

    def matters(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(matters)
    try:
        import transformers as package
    finally:
        logger.removeFilter(matters)
    return package


def config_class(model_type: str) -> Any:
    """Its attributes are what a key means that `config.json` leaves out."""
    known = transformers().CONFIG_MAPPING
    return known[model_type] if model_type in known else transformers().PreTrainedConfig


@functools.cache
def response_parser() -> Any:
    """The class that takes a reply apart by a response template."""
    transformers()
    from transformers.utils.chat_parsing import ResponseParser

    return ResponseParser

"""Reading checkpoints: folders, configs and tensors. Internal to halfbyte."""

from halfbyte.formats.checkpoint import Checkpoint
from halfbyte.formats.files import read_json, read_text
from halfbyte.formats.layers import Description, Weights
from halfbyte.formats.loose import read_layer

__all__ = ["Checkpoint", "Description", "Weights", "read_json", "read_layer", "read_text"]

"""Reading checkpoints: folders, configs and tensors."""

from halfbyte._formats.checkpoint import Checkpoint
from halfbyte._formats.files import read_json, read_text
from halfbyte._formats.layers import Description, Weights
from halfbyte._formats.loose import read_layer

__all__ = ["Checkpoint", "Description", "Weights", "read_json", "read_layer", "read_text"]

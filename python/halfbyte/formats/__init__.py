"""Reading checkpoints: folders, configs and tensors. Internal to halfbyte."""

from halfbyte.formats.checkpoint import Checkpoint
from halfbyte.formats.files import read_json, read_text
from halfbyte.formats.layers import Description, Weights

__all__ = ["Checkpoint", "Description", "Weights", "read_json", "read_text"]

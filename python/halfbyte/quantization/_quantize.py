"""`quantize`, which hands a model to the job of its family."""

from halfbyte._devices import resolve_device
from halfbyte._errors import ArgumentError
from halfbyte._formats.writers import WRITERS
from halfbyte._models.options import Progress
from halfbyte._models.source import DecoderSource
from halfbyte._output import PathLike
from halfbyte.quantization._blockwise import open_as_stored
from halfbyte.quantization._decoder import DecoderJob
from halfbyte.quantization._mxfp4 import Mxfp4Job, takes_mxfp4
from halfbyte.quantization._recipe import Choices
from halfbyte.quantization._report import Report
from halfbyte.quantization._rwkv import RwkvJob
from halfbyte.quantization._samples import Sample, read_sample

FORMATS = (*WRITERS, "mxfp4")


def quantize(
    path_or_hub_id: PathLike,
    output: PathLike,
    format: str | None = None,
    *,
    method: str | None = None,
    bits: int | None = None,
    group_size: int | None = None,
    symmetric: bool | None = None,
    act_order: bool = False,
    head: str | None = None,
    max_size: int | str | None = None,
    calibration: Sample | None = None,
    calibration_tokens: int | None = None,
    context: int | None = None,
    device: str = "auto",
    revision: str | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Writes a quantized copy of a dense model, or converts a quantized one to another format exactly.

    Args:
        path_or_hub_id: A folder, an RWKV-7 file, or the id of a model on the Hugging Face Hub.
        output: The new folder. It appears only when it is complete.
        format: "compressed-tensors", "awq", "gptq", "fp8" for FP8 in compressed-tensors, or "mxfp4". By
            default "compressed-tensors", but "mxfp4" for a dense gpt-oss.
        method: "fitted", "gptq", "awq" or "rtn". By default "fitted", but "rtn" at 8 bits without a text.
        bits: 4, the default, or 8.
        group_size: By default the largest of 128, 64 and 32 that fits every layer. -1 is one group a row.
        symmetric: Leaves out the zero points. By default at 8 bits and for the format "gptq".
        act_order: Makes GPTQ form its groups from inputs of similar size, rather than from neighbours.
        head: "int8" or "int4" rounds the head, and with it a tied embedding, as `load` does.
        max_size: The most that the weights' files may take, in bytes or such as "4.5GB". It chooses each
            layer's bits and groups, and rounds the embedding and the head to 8 bits.
        calibration: A string, the `pathlib.Path` of a text file, or token ids. By default the
            model writes its own.
        calibration_tokens: The most tokens to take. By default 16 for each input of the widest layer,
            up to 65536.
        context: The tokens in each calibration sequence: 512 by default.
        device: Where the calibration tokens run: "auto", "cpu", "cuda" or "cuda:N".
        revision: A branch, tag or commit on the Hub.
        force: Replaces an earlier result at `output`, if nothing was added to it.
        progress: Is called with the work that is done and its total, which is the number of weights.

    Returns:
        The size, and how far the result is from the source.
    """
    choices = Choices(
        method,
        bits,
        group_size,
        symmetric,
        act_order or None,
        calibration,
        calibration_tokens,
        context,
        head,
        max_size,
    )
    job = prepare(path_or_hub_id, revision, format, choices, device)
    return job.run(output, force, progress or (lambda done, total: None))


def prepare(
    path_or_hub_id: PathLike, revision: str | None, format: str | None, choices: Choices, device: str
) -> DecoderJob | Mxfp4Job | RwkvJob:
    """Checks the model and the options, and reads no weights but those that the config needs."""
    if format is not None and (not isinstance(format, str) or format not in FORMATS):
        raise ArgumentError(f"format: expected awq, gptq, compressed-tensors, fp8 or mxfp4, found {format!r}")
    resolved = resolve_device(device)
    sample = None if choices.calibration is None else read_sample("calibration", choices.calibration)
    source = open_as_stored(path_or_hub_id, revision)
    format = format or ("mxfp4" if takes_mxfp4(source) else "compressed-tensors")
    if format == "mxfp4":
        return Mxfp4Job(source, choices, resolved)
    if isinstance(source, DecoderSource):
        return DecoderJob(source, format, choices, sample, resolved)
    return RwkvJob(source, format, choices, sample, resolved)

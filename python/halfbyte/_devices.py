"""Turns the `device` and `activations` arguments into what the compiled library takes."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from halfbyte import _core
from halfbyte._arguments import choice, optional_string
from halfbyte._errors import ArgumentError, DeviceError, Error, UnsupportedError

COMPUTE_TYPES = {
    "auto": _core.Activations.automatic,
    "float": _core.Activations.floating,
    "int8": _core.Activations.int8,
    "fp8": _core.Activations.fp8,
    "int4": _core.Activations.int4,
}


def build_summary() -> str:
    """The back ends of this build, such as "CPU and CUDA (sm_80, sm_90a)"."""
    targets = ", ".join(f"sm_{target}" for target in _core.cuda_architectures().split())
    return f"CPU and CUDA ({targets})" if targets else "CPU only"


def resolve_device(device: object) -> _core.Device:
    """A usable device from "auto", "cpu", "cuda", "cuda:N" or an object that prints so (`torch.device`)."""
    name = str(device)
    if name == "auto":
        return _best_device()
    try:
        resolved = _core.Device(name)
    except ArgumentError:
        raise ArgumentError(f"device: expected auto, cpu, cuda or cuda:N, found {device!r}") from None
    if resolved.is_cuda:
        _core.device_name(resolved)  # Raises if it is missing.
    return resolved


@contextmanager
def starting(device: _core.Device) -> Iterator[None]:
    """A GPU's first use takes about a second, which then passes beside the block's imports."""
    if not device.is_cuda:
        yield
        return

    def start() -> None:
        with suppress(Error):  # The block's own use of the GPU will raise it.
            _core.free_bytes(device)

    thread = threading.Thread(target=start, name="halfbyte-start")
    thread.start()
    try:
        yield
    finally:
        thread.join()


def resolve_activations(activations: str) -> _core.Activations:
    """For weight-only layers."""
    if activations == "int4":
        raise UnsupportedError("activations: weight-only layers have no int4 compute type")
    if not isinstance(activations, str) or activations not in COMPUTE_TYPES:
        raise ArgumentError(f"activations: expected auto, float, int8 or fp8, found {activations!r}")
    return COMPUTE_TYPES[activations]


def svdq_layer_options(device: object, activations: str, kernel: str | None = None) -> _core.LinearOptions:
    compute_type = choice("activations", activations, COMPUTE_TYPES)
    return _core.LinearOptions(
        resolve_device(device), compute_type, kernel=optional_string("kernel", kernel) or ""
    )


def _best_device() -> _core.Device:
    if _core.cuda_device_count() > 0 or _gpu_present():
        try:
            return resolve_device("cuda")
        except DeviceError as error:
            warnings.warn(f"running on the CPU: {error}", RuntimeWarning, stacklevel=4)
    return _core.Device("cpu")


def _gpu_present() -> bool:
    """Whether NVIDIA's driver offers a card, natively or under WSL, and the user has not hidden them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/libcuda.so.1").exists()

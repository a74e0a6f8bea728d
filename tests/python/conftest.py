import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

from halfbyte import CheckpointError, _core
from halfbyte._models.hub import find_folder

# The same few examples in every run. `--hypothesis-profile thorough` tries new ones, and shrinks a failure.
settings.register_profile(
    "thorough", max_examples=500, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.register_profile(
    "quick",
    settings.get_profile("thorough"),
    max_examples=15,
    derandomize=True,
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def fixtures():
    """The folder of checkpoints made by the upstream packers."""
    folder = os.environ.get("HALFBYTE_FIXTURES")
    if not folder:
        pytest.skip("HALFBYTE_FIXTURES is not set")
    if not Path(folder, "llm").is_dir():
        pytest.fail(f"HALFBYTE_FIXTURES: {folder} has no llm folder")
    return Path(folder)


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    """Runs a test on each device. `parametrize("device", ["cuda"], indirect=True)` picks one."""
    if request.param == "cuda" and _core.cuda_device_count() == 0:
        pytest.skip("no GPU" if _core.cuda_architectures() else "built without CUDA")
    return request.param


@pytest.fixture(scope="session")
def real_model():
    """The folder of a small trained model."""
    try:
        return find_folder("HuggingFaceTB/SmolLM2-135M-Instruct", None, check=lambda config: None)
    except CheckpointError as error:
        pytest.skip(str(error))


@pytest.fixture
def interruptible():
    """Makes SIGINT a KeyboardInterrupt even in a background job, which starts with it ignored."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, usual)

import pytest


@pytest.fixture(autouse=True)
def _torch_has_the_device(request):
    if "device" in request.fixturenames and request.getfixturevalue("device") == "cuda":
        import torch

        if not torch.cuda.is_available():
            pytest.skip("PyTorch has no GPU")

from importlib.util import find_spec

import numpy as np
import pytest

from altmin.backends import devices


class Remote:
    """A device that NumPy cannot read, with a record of all that the solvers fetch from it."""

    def __init__(self, xp, device, fetch):
        self.xp, self.device, self.fetch, self.sizes = xp, device, fetch, []

    def put(self, array):
        return self.xp.asarray(np.array(array), device=self.device)

    def read(self, array):
        """The values of an array that must be on this device."""
        assert type(array) is type(self.put([0.0]))
        assert array.device == self.put([0.0]).device
        return self.fetch(array)

    def record_fetch(self, array):
        actual = self.fetch(array)
        self.sizes.append(actual.size)
        return actual


def _get_library(name):
    if name == "strict":
        import array_api_strict

        return array_api_strict, array_api_strict.Device("device1")
    if name == "cupy":
        cupy = pytest.importorskip("cupy")
        if not cupy.is_available():
            pytest.skip("needs a GPU")
        return pytest.importorskip("array_api_compat.cupy"), cupy.cuda.Device()
    torch = pytest.importorskip("torch")
    return torch, "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["strict", *filter(find_spec, ["torch", "cupy"])])
def remote(request, monkeypatch):
    """Without a GPU, PyTorch's CPU is treated as one."""
    device = Remote(*_get_library(request.param), devices._copy_to_host)
    monkeypatch.setattr(devices, "_copy_to_host", device.record_fetch)
    monkeypatch.setattr(devices.Device, "is_remote", True)
    return device

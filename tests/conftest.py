import os

import pytest

from bridge.builder.buckets.choice import MOST_CHOSEN
from bridge.runtime import cuda


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not cuda.device_count():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        elif item.get_closest_marker("alone") and "PYTEST_XDIST_WORKER" in os.environ:
            item.add_marker(pytest.mark.skip(reason="runs alone, with scripts/test -m alone -n 0"))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    os.environ["ONNX_BRIDGE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def few_buckets():
    """With no GPU their plans cannot run, and one shows that they build."""
    with pytest.MonkeyPatch.context() as patch:
        if not cuda.device_count():
            patch.setattr("bridge.builder.buckets.choice.MOST_CHOSEN", 1)
        yield


@pytest.fixture
def all_buckets(monkeypatch):
    monkeypatch.setattr("bridge.builder.buckets.choice.MOST_CHOSEN", MOST_CHOSEN)


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)

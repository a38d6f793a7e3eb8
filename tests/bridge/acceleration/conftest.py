import pytest


@pytest.fixture(scope="module", autouse=True)
def kept_whatever_the_speed():
    """On a GPU, models this small may be quicker in PyTorch."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bridge.acceleration.conversion.is_worth_it", lambda *_: True)
        yield

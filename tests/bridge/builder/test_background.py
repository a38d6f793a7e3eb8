import threading
import time

import pytest

import bridge
from bridge.builder.background import Background


def test_loading_that_hangs_becomes_an_error():
    release = threading.Event()
    with pytest.raises(bridge.BuildError, match="compiling kernels"), Background(0.05) as opening:
        opening.start(tuple, lambda plans: release.wait())
        opening.result()
    release.set()


def test_the_builders_time_does_not_count():
    with Background(0.5) as opening:
        opening.start(lambda: time.sleep(1) or ("plan",), len)
        assert opening.result() == 1


def test_the_builders_error_is_raised_by_the_result_and_not_by_waiting():
    with Background(float("inf")) as opening:
        opening.start(lambda: 1 / 0, len)
        opening.wait()
        with pytest.raises(ZeroDivisionError):
            opening.result()


@pytest.mark.parametrize(("error", "waits"), [(ValueError, True), (KeyboardInterrupt, False)])
def test_an_error_waits_for_the_thread_and_ctrl_c_does_not(error, waits):
    ended = threading.Event()
    with pytest.raises(error), Background(60) as opening:
        opening.start(tuple, lambda plans: time.sleep(1) or ended.set())
        raise error
    assert ended.is_set() == waits

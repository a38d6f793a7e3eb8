import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from bridge.runtime.one_thread import OneThread


def from_a_new_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result(60)


def test_other_threads_work_is_done_on_one_and_the_main_threads_in_place():
    one, places = OneThread(), []

    def note():
        places.append(threading.current_thread())

    one.run(note)
    for _ in range(3):
        from_a_new_thread(one.run, note)

    assert places[0] is threading.main_thread()
    assert {place.name for place in places[1:]} == {"onnx-bridge shapes"}
    assert len(set(places)) == 2


def test_an_error_reaches_its_caller_and_the_thread_goes_on():
    one, done = OneThread(), []
    with pytest.raises(ZeroDivisionError):
        from_a_new_thread(one.run, lambda: 1 / 0)
    from_a_new_thread(one.run, lambda: done.append(True))
    assert done == [True]


def test_it_keeps_no_work_and_ends_with_its_owner():
    one, places = OneThread(), []

    def note():
        places.append(threading.current_thread())

    from_a_new_thread(one.run, note)
    work = weakref.ref(note)
    del note
    gc.collect()
    assert work() is None

    del one
    places[0].join(60)
    assert not places[0].is_alive()

import pytest

from graph_fixes import origin


@pytest.mark.parametrize("detour", ["", "/.", "/tests/.."])
def test_our_own_frames_are_known_however_the_search_path_is_spelled(detour):
    root = origin.__file__.removesuffix("/graph_fixes/origin.py")
    assert not origin.is_user_file(f"{root}{detour}/bridge/errors.py")
    assert origin.is_user_file(f"{root}{detour}/examples/embeddings.py")

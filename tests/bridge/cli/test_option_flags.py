import argparse

import pytest

from bridge.cli import build, option_flags, rebuild


def options(command, *flags):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return option_flags.read(parser.parse_args(["model", "-o", "out", *flags]))


@pytest.mark.parametrize("command", [build, rebuild])
def test_buckets_and_plugins_reach_the_options(command):
    given = options(command, "--buckets", "seq=32,64", "--plugin", "a.so", "--buckets", "batch=8")
    assert (given.buckets, given.plugins) == ({"seq": (32, 64), "batch": (8,)}, ("a.so",))
    assert options(command, "--no-buckets").buckets is False
    assert options(command).buckets is None


def test_steps_that_are_no_numbers_are_wrong_usage(capsys):
    with pytest.raises(SystemExit, match="2"):
        options(build, "--buckets", "seq=many")
    assert "seq=32,64,128" in capsys.readouterr().err

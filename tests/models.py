"""Helpers for tests that convert PyTorch models."""

import contextlib
import inspect

import torch
from torch.utils import _pytree as pytree

import bridge
from bridge.export import Request, export
from bridge.fix import chosen_passes, fix
from bridge.report import Report
from bridge.runtime import Engine, cuda
from bridge.verify.graph_runner import backend_of

HAS_GPU = cuda.device_count() > 0
# The engine where there is a GPU, and else its graph on onnxruntime. A plan is built either way.
BACKEND = "tensorrt" if HAS_GPU else "onnxruntime"
DEVICE = "cuda" if HAS_GPU else "cpu"


class Lambda(torch.nn.Module):
    """A function as a model, with the function's own argument names."""

    def __init__(self, function):
        super().__init__()
        self.forward = function


def convert(model, args=(), kwargs=None, *, options=None, **settings):
    """export_and_build, with an engine that can be called on this machine.

    Buckets take time to build, so a test asks for them. The corpus has them.
    """
    model = Lambda(model) if inspect.isfunction(model) else model
    defaults = {"backend": BACKEND, "cache": False, "buckets": False}
    chosen = bridge.Options(**{**defaults, **(options or {})})
    return bridge.export_and_build(model, args, kwargs, options=chosen, **settings)


@contextlib.contextmanager
def runnable(model, args=(), *, options=None, **settings):
    """As `convert`. With no GPU it spares the time for a plan that could not be run."""
    if HAS_GPU:
        yield convert(model, args, options=options, **settings)
        return
    model = Lambda(model) if inspect.isfunction(model) else model
    chosen = bridge.Options(**(options or {}))
    exported = export(model, Request(args, options=chosen, **settings))
    fixed = fix(exported, chosen_passes(chosen), chosen)
    with backend_of(fixed.model, fixed.signature) as backend:
        signature, state = fixed.signature, exported.initial_state
        yield Engine(signature, exported.profiles, backend, Report(""), None, state)


def moved(value, device=DEVICE):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)


def assert_matches(engine, model, *args, tolerance=1e-2, **kwargs):
    """The engine, called on this machine's best device, against the model on the CPU."""
    actual = engine(*moved(args), **moved(kwargs))
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    with torch.no_grad():
        expected = model(*args, **kwargs)
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True, check_device=False
    )


def cases_of(module):
    """The names of the cases in a module of the corpus."""
    functions = inspect.getmembers(module, inspect.isfunction)
    return [name for name, f in functions if f.__module__ == module.__name__ and name[0] != "_"]


def convert_case(case, **settings):
    example = case.inputs(**case.points()[0])
    settings["options"] = {"buckets": None, **settings.get("options", {})}
    engine = convert(
        case.model, example, dynamic_shapes=case.axes, profiles=case.ranges, **settings
    )
    failed = [str(each) for each in engine.report.buckets if "failed" in each.why]
    failed += [note for note in engine.report.notes if "The bucket" in note]
    assert not failed, failed
    return engine

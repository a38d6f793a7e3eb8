"""Bundles that the tests of shipping and serving share. Each is converted once."""

import functools
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from bridge import bundle, cache
from models import convert

ROOT = Path(__file__).parent.parent


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(8, 16, batch_first=True)
        self.head = nn.Linear(16, 5)

    def forward(self, frames, gain):
        scores = self.head(self.rnn(frames)[0]) * gain[:, None, None]
        return {"scores": scores, "total": scores.sum((1, 2))}


def converted(name, model, args, **settings):
    folder = cache.root() / "test-bundles" / name
    convert(model, args, output_dir=folder, **settings).close()
    return folder


@functools.cache
def tagger():
    """An LSTM and its bundle. Long inputs fit in small batches alone."""
    torch.manual_seed(0)
    model = Tagger().eval()
    return model, converted(
        "tagger",
        model,
        (torch.randn(2, 6, 8), torch.rand(2) + 1),
        dynamic_shapes=({0: "batch", 1: "seq"}, {0: "batch"}),
        profiles=[
            {"batch": (1, 4, 16), "seq": (1, 6, 12)},
            {"batch": (1, 2, 3), "seq": (13, 20, 40)},
        ],
    )


def copy_of_tagger(folder):
    return Path(shutil.copytree(tagger()[1], folder))


def reseal(folder, **changes):
    """Make a changed bundle whole again, as if it had been written so."""
    _, report = bundle.checked(tagger()[1])
    bundle.seal(folder, replace(bundle.Manifest.read(folder), **changes), report)


def with_plans(folder, **changes):
    reseal(folder, plans=tuple(replace(p, **changes) for p in bundle.Manifest.read(folder).plans))


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def start_python(code, *args, **settings):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, **settings)

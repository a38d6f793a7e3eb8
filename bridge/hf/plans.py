"""Loads a decoder's plans of fixed shapes, one for each room. They are the bundle's buckets.

An engine pads a call into its buckets by copying it. These are bound to the decoder's own buffers.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from bridge import bundle
from bridge.bundle import machine
from bridge.errors import BundleError
from bridge.hf.buffers import Buffers
from bridge.hf.rooms import Room, Rooms
from bridge.runtime import Engine, cuda
from bridge.runtime.bound import BoundCall
from bridge.runtime.plan import Context, Plan, PlanBytes, PlanFile
from bridge.runtime.ready import announce_compiling


def files_of(manifest: bundle.Manifest, rooms: Rooms) -> dict[Room, PlanFile]:
    return {
        room: replace(manifest.plans[0], file=bucket.file)
        for room in rooms.all()
        for bucket in (manifest.buckets.plans if manifest.buckets else ())
        if bucket.room == room.sizes and not bucket.counts
    }


def load(
    engine: Engine, manifest: bundle.Manifest, rooms: Rooms, buffers: Buffers
) -> dict[Room, BoundCall]:
    """Each is compiled and captured now, so that no step has anything left to prepare."""
    if manifest.buckets is None or not (files := files_of(manifest, rooms)):
        return {}
    folder, gpu = engine.path, engine.on_gpu.gpu
    assert folder is not None and gpu is not None
    # The buffers are filled on torch's stream, and the first runs are on another.
    torch.cuda.synchronize(gpu.index)
    stored = {room: PlanBytes.read(folder, file, manifest.files) for room, file in files.items()}
    weights = engine.on_gpu.weights(folder, manifest.buckets.weights)
    with gpu:
        try:
            plans = {
                room: Plan(stored[room], engine.signature, gpu, weights, caches=True)
                for room in files
            }
        except BundleError as error:
            raise machine.refusal(folder, manifest, gpu.index, error) from error
        scratch = cuda.Buffer(gpu, max(plan.scratch_size for plan in plans.values()))
        stream, calls = cuda.Stream(gpu), {}
        for number, (room, plan) in enumerate(plans.items(), 1):
            announce_compiling(plan, number, len(plans))
            views = buffers.views(room)
            context = Context(plan, 0, scratch, stream.handle, specialise=True)
            context.set_shapes([tuple(tensor.shape) for tensor in views.inputs])
            addresses = [tensor.data_ptr() for tensor in (*views.inputs, *views.outputs)]
            calls[room] = BoundCall(context, addresses, stream, views)
            calls[room].make_ready(with_graph=True)
            plan.cache_kernels()
    return calls

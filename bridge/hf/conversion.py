"""What a model that generates goes through, with an encoder or without."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from bridge import bundle, shapes
from bridge.bundle.write import verifications, writing
from bridge.errors import BridgeError, ExportError, UsageError, VerificationError
from bridge.export import Request, failures
from bridge.export.scope import borrowed
from bridge.hf import folder
from bridge.hf.decoder import Decoder
from bridge.hf.examples import Sources, Steps
from bridge.hf.planning import Planning
from bridge.hf.room_builds import RoomBuilds
from bridge.hf.rooms import Room, Rooms
from bridge.hf.step import Encoder, Step
from bridge.options import Options
from bridge.pipeline import convert, export_and_build
from bridge.report.progress import Stages
from bridge.runtime import Engine

TYPICAL_PIECE = 16
_CACHE_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_UNSUPPORTED = (
    "Models with recurrent layers or a cache of their own are not supported, "
    "nor those that place a token by the cache's length."
)
# Both sides are PyTorch, which rounds otherwise for one token than for many.
_MOST_DIFFERENCE = {torch.float32: 0.02, torch.float16: 0.1, torch.bfloat16: 0.3}


class Conversion:
    """What both kinds of model go through."""

    def __init__(
        self, model: Any, precision: str | None, tokenizer: Any, output_dir: Any, options: Any
    ) -> None:
        if not isinstance(options, Options | None):
            raise UsageError("options must be a bridge.Options, such as Options(verbose=True).")
        if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
            raise UsageError(
                f"tokenizer is a {type(tokenizer).__name__}, not a tokenizer or processor.",
                "Pass what AutoTokenizer or AutoProcessor gives.",
            )
        if not isinstance(output_dir, str | os.PathLike | None):
            raise UsageError(f"output_dir is {output_dir!r}; give a folder's path.")
        self._model, self._precision, self._tokenizer = model, precision, tokenizer
        self._options: Options = options or Options()
        self._destination = None if output_dir is None else Path(output_dir).expanduser()
        if self._destination is not None:
            bundle.check_destination(self._destination)
        self._encoder: Engine | None = None

    def steps(
        self, sources: Sources | None, ranges: dict[str, shapes.Range], shortest: int
    ) -> Steps:
        model, max_length = self._model, ranges["window"][-1]
        dtype = _CACHE_TYPES.get(str(self._precision), model.dtype)
        try:
            steps = Steps(model, dtype, sources, shortest)
            _require_room(steps.past, ranges["batch"][-1] * max_length)
            _check_step(model, steps, max_length)
        except BridgeError:
            raise
        except Exception as error:
            raise ExportError(
                f"{type(model).__name__} does not run with a key-value cache of fixed length.",
                _UNSUPPORTED,
                failures.example_error(error, model).places,
            ) from error
        return steps

    def encoder(self, sources: Sources, steps: Steps, own: Rooms) -> Engine:
        _require_room(steps.cross, own.batches[-1] * own.sources[-1] * len(steps.cross))
        axes, profile = {0: "batch"}, {"batch": (1, 1, own.batches[-1])}
        example, listed = {"batch": min(own.batches[-1], 2)}, {"batch": own.batches}
        if not sources.shape:
            axes[1], profile["source"] = "source", (1, own.sources[0], own.sources[-1])
            example["source"], listed["source"] = min(own.sources[0], TYPICAL_PIECE), own.sources
        options = self._options
        convert_it = functools.partial(
            export_and_build,
            encoder := Encoder(self._model),
            inputs := sources(**example),
            dynamic_shapes=[axes] * len(inputs),
            profiles=profile,
            make_inputs=sources,
            precision=self._precision,
            options=replace(options, buckets=options.buckets is not False and listed),
        )
        self._encoder = _sooner_or_whole(encoder, convert_it)
        return self._encoder

    def decoder(self, steps: Steps, ranges: dict[str, shapes.Range]) -> tuple[Engine, Decoder]:
        with RoomBuilds(self._options) as builds:
            engine = self._engine(steps, ranges, builds)
            return engine, self._finish(engine, steps, builds)

    def _engine(self, steps: Steps, ranges: dict[str, shapes.Range], builds: RoomBuilds) -> Engine:
        sizes = _checked_rooms(Rooms.of(ranges))
        rows, tokens = {0: "batch"}, {0: "batch", 1: "seq"}
        axes: list[Any] = [tokens, tokens, {**rows, 1: "window"}, None, None]
        axes.append([{**rows, 2: "window"}] * len(steps.past))
        if steps.cross:
            axes += [[{**rows, 2: "source"}] * len(steps.cross), {**rows, 1: "source"}]
        # The engine's own buckets and CUDA graphs would each hold a copy of the cache.
        options = replace(
            self._options,
            max_cuda_graphs=0,
            buckets=False,
            check_sizes=self._options.check_sizes or [room.sizes for room in sizes],
        )
        # Ranges are measured on it, and a sequence's first token reaches the largest values.
        request = Request(steps(*sizes[0], is_first=True), None, axes, ranges, options=options)
        own_plans = None if self._options.buckets is False else builds.start
        step, precision = steps.step, self._precision
        return _sooner_or_whole(
            step, lambda: convert(step, request, steps, precision, own_plans=own_plans)
        )

    def _finish(self, engine: Engine, steps: Steps, builds: RoomBuilds) -> Decoder:
        """Completes the decoder's bundle where it lies, and puts a copy in its place."""
        own, report, options = engine.path, engine.report, self._options
        assert own is not None
        stages, decoder = Stages(verbose=options.verbose), Decoder(engine)
        with stages("buckets", "building and checking the steps"):
            planning = Planning(engine, decoder, steps, options)
            manifest = planning.add_to(bundle.Manifest.read(own), builds)
        report.model = type(self._model).__name__
        report.seconds["buckets"] = report.seconds.get("buckets", 0.0) + stages.seconds["buckets"]
        with stages("bundle", "writing the bundle"), writing(self._destination or own):
            folder.write_configs(own, self._model, self._tokenizer)
            if self._encoder is not None and self._encoder.path is not None:
                bundle.publish(self._encoder.path, own / folder.ENCODER)
                report.notes.append(f"This is the decoder. {folder.ENCODER}/ has its own report.")
            manifest = replace(manifest, verified=verifications(manifest, report))
            large = [f"{bundle.GRAPH_FILE}.data", *(plan.file for plan in manifest.plans)]
            bundle.seal(own, manifest, report, unchanged=large)
            if self._destination is not None:
                bundle.publish(own, self._destination)
                engine.path = self._destination.absolute()
        return decoder


def _sooner_or_whole(part: Encoder | Step, convert_it: Callable[[], Engine]) -> Engine:
    """If one layer cannot stand for the others, each is traced. Only then does an error count."""
    if part.repeats:
        with contextlib.suppress(ExportError, VerificationError):
            return convert_it()
        part.repeats = False
    return convert_it()


def _check_step(model: Any, steps: Steps, window: int) -> None:
    """A model differs here if it keeps anything else, or takes the window's end for the text's."""
    ids = steps.ids
    arguments = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if steps.sources is not None:
        arguments = dict(zip((steps.sources.name, "attention_mask"), steps.source, strict=False))
        arguments["decoder_input_ids"] = ids
    elif "position_ids" in steps.step.parameter_names:
        arguments["position_ids"] = torch.arange(steps.count, device=ids.device)[None]
    with borrowed(steps.step):
        expected = _centred(model(**arguments, use_cache=False, return_dict=True).logits[:, -1:])
        starts = [steps.count - 1, *[0] * (steps.sources is None)]
        found = [_centred(steps.step.read(*steps.sample(n, window))[0]) for n in starts]
    most = _MOST_DIFFERENCE.get(model.dtype, 0.02) * expected.norm()
    if any((actual - expected).norm() > most for actual in found):
        raise ExportError(
            f"{type(model).__name__} gives other logits with a key-value cache of fixed length.",
            _UNSUPPORTED,
        )


def _centred(logits: torch.Tensor) -> torch.Tensor:
    return logits.float() - logits.float().mean()


def _checked_rooms(own: Rooms) -> list[Room]:
    """The example first. Each size is at its largest alone: together they may take gigabytes."""
    batch, piece = own.batches[-1], own.longest_piece
    least = Room(1, 1, own.windows[0], own.sources[0])
    odd = [min(steps[0] + 37, steps[-1]) for steps in (own.windows, own.sources)]
    return [
        least._replace(batch=min(batch, 2), seq=min(piece, TYPICAL_PIECE)),
        least,
        least._replace(batch=batch),
        least._replace(seq=piece),
        least._replace(window=own.windows[-1], source=own.sources[-1]),
        Room(min(batch, 3), min(piece, 7), *odd),
    ]


def _require_room(parts: list[torch.Tensor], tokens: int) -> None:
    if (size := tokens * max(part[0, :, 0].numel() for part in parts)) > shapes.LARGEST_SIZE:
        raise UsageError(
            f"The cache would need a tensor of {size} elements, "
            f"which is past TensorRT's limit of {shapes.LARGEST_SIZE}.",
            "Lower max_batch or the lengths.",
        )

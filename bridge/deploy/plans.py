"""Makes a bundle's plans anew from its graph."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import graph_fixes
from bridge.builder.buckets import choice
from bridge.builder.buckets.job import BucketJob
from bridge.builder.plans import building
from bridge.bundle import GRAPH_FILE, Manifest
from bridge.fix import target_for
from bridge.options import Options
from bridge.report import Report
from graph_fixes import Target
from graph_fixes.passes import WORKAROUNDS


def make_plans(folder: Path, manifest: Manifest, report: Report, options: Options) -> Manifest:
    """With the buckets that it had, unless `options` name others."""
    graph, signature, profiles = folder / GRAPH_FILE, manifest.signature, manifest.profiles
    target = target_for(profiles, options)
    chosen = _buckets(graph, manifest, report, target, options)
    shares = bool(chosen.boxes) and any(plan.weights for plan in manifest.plans)
    with (
        building(
            graph, folder, signature, profiles, options, WORKAROUNDS, shares_weights=shares
        ) as plans,
        BucketJob(graph, chosen.boxes, profiles, target, options) as job,
    ):
        manifest = replace(manifest, plans=plans(), buckets=job.result())
    report.buckets = chosen.records(manifest.buckets, profiles)
    report.notes += job.problems
    return manifest


def _buckets(
    graph: Path, manifest: Manifest, report: Report, target: Target, options: Options
) -> choice.Choice:
    if options.buckets is None:
        boxes = [dict(plan.ranges) for plan in manifest.buckets.plans] if manifest.buckets else []
        return choice.Choice(boxes, {each.size: each for each in report.buckets if each.why})
    choice.require_known_sizes(options, manifest.profiles)
    model = graph_fixes.load(graph, trust_shapes=True)
    return choice.choose(model, manifest.signature, manifest.profiles, target, options)

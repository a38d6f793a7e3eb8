from dataclasses import replace

import ml_dtypes
import numpy as np

from bridge import bundle
from bridge.bundle import reference
from bridge.verify.cases import Case
from bundles import tagger


def case(batch, input_bytes, output_size=4, dtype=np.float32):
    outputs = {"scores": np.ones(output_size, dtype), "total": np.array(3, dtype)}
    return Case({"batch": batch, "seq": 1}, [np.zeros(input_bytes // 4, np.float32)] * 2, outputs)


def test_large_cases_are_left_out_and_large_outputs_sampled(tmp_path):
    cases = [case(16, 4 << 20), case(1, 64, output_size=5_000_000), case(2, 128)]
    stored = reference.write_cases(tmp_path, bundle.Manifest.read(tagger()[1]), cases)

    assert [entry.sizes["batch"] for entry in stored] == [2, 1]
    assert stored[1].shapes["scores"] == [5_000_000]
    assert (tmp_path / "reference.npz").stat().st_size < 50_000


def test_sample_reaches_every_row_and_column():
    rows, columns = np.indices((1024, 1024))
    assert len(set(reference.sampled(rows))) == len(set(reference.sampled(columns))) == 1024


def test_bfloat16_and_scalars_come_back_as_they_were(tmp_path):
    manifest = bundle.Manifest.read(tagger()[1])
    outputs = tuple(replace(spec, dtype="bfloat16") for spec in manifest.signature.outputs)
    manifest = replace(manifest, signature=replace(manifest.signature, outputs=outputs))
    reference.write_cases(tmp_path, manifest, [case(1, 8, dtype=ml_dtypes.bfloat16)])

    _, (_, total) = bundle.read_case(tmp_path, manifest, 0)
    assert (total.dtype, total.shape, total.item()) == (ml_dtypes.bfloat16, (), 3)

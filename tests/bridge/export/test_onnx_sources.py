import numpy as np
import onnx
import pytest

import bridge
import graph_fixes
import graphs
from models import convert

X = np.arange(35, dtype=np.float32).reshape(1, 1, 5, 7)
EYE = np.eye(64, dtype=np.float32)


def snapshot(root, location="model.onnx_data"):
    """Laid out as the Hugging Face cache does: each file is a link to a blob."""
    text = "g (float[2, 64] x) => (float[2, 64] y) { y = MatMul(x, w) }"
    blobs, folder = root / "blobs", root / "snapshots/main/onnx"
    blobs.mkdir(), folder.mkdir(parents=True)
    path = folder / "model.onnx"
    onnx.save(
        graphs.parse(text, w=EYE), path, save_as_external_data=True, location="model.onnx_data"
    )
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    for file in list(folder.iterdir()):
        file.rename(blobs / file.suffix[1:])
        file.symlink_to(f"../../../blobs/{file.suffix[1:]}")
    return path


def test_weights_behind_links_convert_and_are_checked(tmp_path):
    engine = convert(snapshot(tmp_path))
    assert engine.report.passed("graph")
    np.testing.assert_allclose(engine(EYE[:2]), EYE[:2])


@pytest.mark.parametrize("location", ["../../../blobs/onnx_data", "{}/blobs/onnx_data", "link"])
def test_weights_outside_the_folder_are_refused(tmp_path, location):
    path = snapshot(tmp_path, location.format(tmp_path))
    (tmp_path / "private").write_bytes(EYE.tobytes())
    (path.parent / "link").symlink_to(tmp_path / "private")
    with pytest.raises(bridge.ExportError, match="leads out of its folder"):
        convert(path)


def resize(node, opset, scales, inputs=""):
    text = f"g (float[1, 1, 5, 7] x{inputs}) => (float[1, 1, h, w] y) {{ y = {node} }}"
    weights = {} if inputs else {"s": np.array([1, 1, *scales], np.float32)}
    return graphs.parse(text, opset, **weights, none=np.zeros(0, np.float32))


@pytest.mark.parametrize("scales", [(2, 3), (1.5, 2.5), (0.6, 0.75), (0.6, 1.5)], ids=str)
@pytest.mark.parametrize(
    ("node", "opset"),
    [
        ('Resize<mode = "nearest">(x, s)', 10),
        ('Resize<mode = "linear">(x, s)', 10),
        ('Upsample<mode = "nearest">(x, s)', 9),
        ('Upsample<mode = "linear">(x, s)', 9),
        (
            'Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn", '
            'nearest_mode = "floor">(x, none, s)',
            11,
        ),
    ],
)
def test_an_old_resize_keeps_its_meaning(node, opset, scales):
    scales = [1 / scale if scale < 1 and opset == 9 else scale for scale in scales]
    model = resize(node, opset, scales)
    result = graph_fixes.fix(model)
    assert result.opset_import[0].version == 13
    np.testing.assert_allclose(graphs.run(result, {"x": X}), graphs.run(model, {"x": X}), atol=1e-4)


def test_an_old_resize_by_computed_scales_keeps_its_meaning():
    model = resize("Resize(x, s)", 10, None, ", float[4] s")
    feed = {"x": X, "s": np.array([1, 1, 0.6, 1.5], np.float32)}
    raised = graph_fixes.to_proto(graph_fixes.load(model))
    np.testing.assert_array_equal(graphs.run(raised, feed), graphs.run(model, feed))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_an_old_resize_converts(mode):
    model = resize(f'Resize<mode = "{mode}">(x, s)', 10, (0.6, 1.5))
    assert convert(model, (X,)).report.passed("graph")


def test_a_file_with_no_source_lines_is_refused_at_its_own_node_in_its_own_terms():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
        g (float[6] x) => (float[?] y) <float[1] zero = {0}> {
            above = Greater(x, zero) some = Compress(x, above)
            ["/head/Norm"] y = LpNormalization(some) }""")
    with pytest.raises(bridge.FixError) as caught:
        convert(model)

    assert "node /head/Norm\n      y = LpNormalization(some)" in str(caught.value)
    assert "Where node" in str(caught.value)
    assert not any(word in str(caught.value.places) for word in ("torch", "unknown line"))

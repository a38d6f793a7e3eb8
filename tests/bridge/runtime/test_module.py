import pytest
import torch
import transformers
from torch.utils import _pytree as pytree

import bridge
from applications import text_classifier
from bridge.runtime.module import describe
from models import BACKEND

TEXTS = ["a good film", "a bad film , a very bad one"]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    pipe, folder = text_classifier(), tmp_path_factory.mktemp("bundle")
    pipe.model.config._name_or_path = str(folder)
    inputs = pipe.tokenizer(TEXTS, padding=True, return_tensors="pt").to(pipe.device)
    engine = bridge.export_and_build(
        pipe.model,
        kwargs=inputs,
        dynamic_shapes={name: {1: "seq"} | {0: "batch"} for name in inputs},
        profiles={"batch": (1, 2, 4), "seq": (2, 8, 16)},
        output_dir=folder,
        options=bridge.Options(backend=BACKEND, buckets=False),
    )
    return pipe, inputs, engine


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_transformers_pipeline_takes_the_module(converted, is_loaded):
    pipe, inputs, engine = converted
    module = (bridge.load(engine.path, BACKEND) if is_loaded else engine).as_module()
    assert (module.device, module.dtype) == (pipe.model.device, pipe.model.dtype)
    assert type(module.config) is type(pipe.model.config)
    assert module(**inputs).loss is None
    assert type(module(**inputs, return_dict=False)) is tuple

    fast = transformers.pipeline("text-classification", model=module, tokenizer=pipe.tokenizer)

    for found, wanted in zip(fast(TEXTS, batch_size=2), pipe(TEXTS), strict=True):
        assert found == {"label": wanted["label"], "score": pytest.approx(wanted["score"], 1e-2)}


def test_the_config_brings_no_path_into_the_bundle(converted):
    folder = converted[2].path
    assert str(folder) not in (folder / "manifest.json").read_text()


def test_the_module_has_no_weights_to_save(converted, tmp_path):
    with pytest.raises(bridge.UsageError, match="no weights"):
        converted[2].as_module().save_pretrained(tmp_path)


def test_a_pipeline_that_would_generate_is_refused(converted, monkeypatch):
    pipe, _, engine = converted
    monkeypatch.setitem(engine.signature.original, "generates", True)
    module = engine.as_module()
    with pytest.raises(bridge.UsageError, match="cannot generate"):
        transformers.pipeline("text-generation", model=module, tokenizer=pipe.tokenizer)("a")


def test_a_config_of_the_users_own_stays_out_of_the_bundle():
    model = torch.nn.Linear(2, 2).half()
    model.config = {"password": "secret"}
    assert describe(model) == {"dtype": "float16", "device": "cpu"}


def test_outputs_are_pytrees(converted):
    _, inputs, engine = converted
    output = engine(**inputs)

    doubled = pytree.tree_map(lambda tensor: 2 * tensor, output)

    assert torch.equal(doubled.logits, 2 * output.logits)
    assert doubled.loss is None
    assert [pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(output)] == [
        "['logits']"
    ]

"""The real libraries, with no wrapper, and through `examples/` where there is one."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import applications
import bridge
from bridge import pipeline
from generating import make_seq2seq, sources
from models import BACKEND, DEVICE, HAS_GPU, moved

pytestmark = pytest.mark.filterwarnings("error::bridge.FallbackWarning")

EXAMPLES = Path(__file__).parents[3] / "examples"
OPTIONS = bridge.Options(backend=BACKEND, buckets=False)
CLOSE = 2e-2 if HAS_GPU else 1e-4


@pytest.fixture
def example(tmp_path, monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name))

    monkeypatch.chdir(tmp_path)
    return run


def before_and_after(fast, work):
    calls = fast.calls
    found = work()
    assert fast.calls["engine"] > calls["engine"] and fast.calls["pytorch"] == 0
    fast.restore()
    return found, work()


def test_embeddings_for_far_more_than_was_seen_and_a_start_with_no_conversion(
    example, tmp_path, monkeypatch
):
    pytest.importorskip("sentence_transformers")
    applications.save_bert(transformers.BertModel, tmp_path / "model")
    example("embeddings.py", tmp_path / "model")["fast"].restore()
    monkeypatch.delattr(pipeline, "export_and_build")
    names = example("embeddings.py", (tmp_path / "model").rename(tmp_path / "moved"))
    model, many = names["model"], [f"a {'very ' * (n % 9)} good one" for n in range(500)]

    def work():
        return np.vstack([model.encode(many, batch_size=500), model.encode("a bad film " * 200)])

    assert names["fast"].report.was_loaded
    np.testing.assert_allclose(*before_and_after(names["fast"], work), atol=CLOSE)


def test_text_classification(example, tmp_path):
    applications.text_classifier().save_pretrained(tmp_path / "model")
    names = example("classification.py", tmp_path / "model")
    pipe, texts = names["pipe"], ["a good one " * 50, "bad", "a film"]

    found, wanted = before_and_after(
        names["fast"], lambda: pipe(texts, truncation=True, batch_size=2)
    )

    assert list(names["fast"].engines) == ["model"]
    assert found == [{**each, "score": pytest.approx(each["score"], abs=CLOSE)} for each in wanted]


def test_cross_encoder(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    applications.save_bert(transformers.BertForSequenceClassification, tmp_path, num_labels=1)
    model = library.CrossEncoder(str(tmp_path))
    fast = bridge.accelerate(model, lambda: model.predict([("a film", "good")]), options=OPTIONS)
    pairs = [("a good film " * count, "very bad") for count in range(1, 40)]

    np.testing.assert_allclose(*before_and_after(fast, lambda: model.predict(pairs)), atol=CLOSE)


def test_text_to_image(example, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    applications.text_to_image().save_pretrained(tmp_path / "model")
    names = example("text_to_image.py", tmp_path / "model")
    settings = {"height": 16, "num_inference_steps": 3, "output_type": "np"}
    # Its timesteps are fractions, where those of the run were integers.
    names["pipe"].scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)

    def work():
        generator = torch.Generator().manual_seed(1)
        return names["pipe"](["a", "b c", "d"], generator=generator, **settings).images

    assert sorted(names["fast"].engines) == ["text_encoder", "unet", "vae.decode"]
    np.testing.assert_allclose(*before_and_after(names["fast"], work), atol=CLOSE)


def test_generate_gets_the_generation_engine():
    config = transformers.GPT2Config(
        vocab_size=30,
        n_embd=16,
        n_layer=1,
        n_head=2,
        n_positions=24,
        initializer_range=0.5,
        bos_token_id=0,
        eos_token_id=3,
        pad_token_id=0,
    )
    model = transformers.GPT2LMHeadModel(config).eval().to(DEVICE)
    prompts = torch.randint(4, 30, (11, 4), device=DEVICE)
    fast = bridge.accelerate(
        model,
        lambda: model.generate(prompts[:1], max_new_tokens=3, do_sample=True),
        options=OPTIONS,
    )

    assert "but not its text" in str(fast.report)
    assert torch.equal(*before_and_after(fast, lambda: model.generate(prompts, max_new_tokens=6)))


@pytest.mark.slow
def test_an_encoder_decoder_gets_both_of_its_engines():
    model = make_seq2seq("t5").to(DEVICE)
    short, many = (moved(sources("t5", *lengths)) for lengths in ([4], range(1, 12)))
    fast = bridge.accelerate(
        model, lambda: model.generate(**short, max_new_tokens=3), options=OPTIONS
    )

    assert set(fast.engines) == {"encoder", "decoder"}
    found = model.generate(**many, max_new_tokens=6)
    assert fast.calls == {"engine": 1, "pytorch": 0}
    with pytest.warns(bridge.FallbackWarning, match="'source'"):
        model.generate(**moved(sources("t5", 513)), max_new_tokens=2)
    fast.restore()
    assert torch.equal(found, model.generate(**many, max_new_tokens=6))

"""version_1.tar.xz is a small GPT-2 that the first release exported. Never write it again."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers

import bridge
import bridge.hf
import planted
from bridge.bundle import Manifest
from generating import assert_same_tokens, make_seq2seq, sources
from models import BACKEND, HAS_GPU

FIRST = Path(__file__).with_name("version_1.tar.xz")
PROMPT, TOKENS = torch.tensor([[5, 6, 7]]), [5, 6, 7, 10, 0, 1, 1, 1, 1, 1, 1]


def test_a_bundle_of_the_first_release_generates(tmp_path):
    shutil.unpack_archive(FIRST, folder := tmp_path / "bundle")
    lm = bridge.hf.load_causal_lm(folder, "onnxruntime")
    assert lm.generate(PROMPT, max_new_tokens=8).tolist() == [TOKENS]
    bridge.rebuild_bundle(folder)
    lm = bridge.hf.load_causal_lm(folder, BACKEND)
    assert lm.generate(PROMPT, max_new_tokens=8).tolist() == [TOKENS]


def test_the_command_makes_a_bundle_that_is_enough_to_serve(tmp_path):
    model, source, out = make_seq2seq("whisper"), tmp_path / "whisper", tmp_path / "out"
    model.save_pretrained(source)
    flags = ["--max-batch", "2", *["--no-buckets"] * (not HAS_GPU)]
    ran = planted.command("build", source, "-o", out, *flags)
    assert ran.status == 0, ran
    shutil.rmtree(source)
    lm = bridge.hf.load_seq2seq(out, BACKEND)
    assert_same_tokens(model, lm, sources("whisper", 1, 1), max_new_tokens=12)
    assert transformers.AutoConfig.from_pretrained(out).model_type == "whisper"
    assert not any(str(tmp_path) in path.read_text() for path in out.rglob("*.json"))


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        ("model.onnx", ["--generate"], "Hugging Face name or folder"),
        ("bert", ["--generate"], "does not generate"),
        ("bert", ["--max-source-length=8"], "has no encoder"),
        ("bert", ["--max-batch=2", "--size=seq=1:2:3"], "chooses its own shapes"),
    ],
)
def test_what_the_command_refuses(tmp_path, model, flags, words):
    transformers.BertConfig(architectures=["BertModel"]).save_pretrained(tmp_path / "bert")
    ran = planted.command("build", tmp_path / model, "-o", tmp_path / "out", *flags)
    assert ran.status == 2 and words in ran.err


def test_a_long_float16_window_builds_and_tied_weights_are_stored_once_and_narrow(tmp_path):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=8000, intermediate_size=64, num_hidden_layers=1, **sizes
    )
    config.tie_word_embeddings = True
    model = transformers.LlamaForCausalLM(config).eval()
    lm = bridge.hf.export_causal_lm(model, max_length=2048, precision="fp16", output_dir=tmp_path)
    rooms = [plan.room for plan in Manifest.read(tmp_path).buckets.plans]
    assert [room["window"] for room in rooms if room["seq"] == 1] == [256, 1024, 2048]
    assert lm.report.passed("buckets" if HAS_GPU else "padding")
    narrow = sum(parameter.nbytes for parameter in model.parameters()) / 2
    assert (tmp_path / "model.onnx.data").stat().st_size < 1.1 * narrow
    shared = Manifest.read(tmp_path).buckets.weights.values()
    assert len({each.offset for each in shared if each.shape == (8000, 128)}) == 1

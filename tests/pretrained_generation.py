"""Pretrained models that generate: each check compares a stored bundle's tokens with PyTorch's."""

import contextlib
import tempfile

import numpy as np
import torch
import transformers as hf

import bridge
import bridge.hf
import graph_fixes
from bridge.verify.graph_runner import running
from generating import assert_same_tokens
from models import BACKEND, HAS_GPU
from samples import SAMPLE_RATE, TEXTS, speech

STORY = (
    "The harbour town of Velden opened its new tram line on Monday, six years after work began. "
    "The line links the railway station with the fish market and the hospital, and is expected to "
    "carry nine thousand people a day. The mayor said that the delay was caused by a Roman wall "
    "that was found under the main square. Tickets are free until the end of the month. "
    "Shop owners, who lost trade while the streets were closed, have asked the council for help. "
)


@contextlib.contextmanager
def served(model, name, *, verify=True, processors=hf.AutoProcessor, **settings):
    """The model and its processor, both from the bundle alone."""
    kind = "seq2seq" if model.config.is_encoder_decoder else "causal_lm"
    processor = processors.from_pretrained(name)
    # Without a GPU, plans of fixed shapes only take time.
    options = bridge.Options(cache=False, verify=verify, buckets=None if HAS_GPU else False)
    with tempfile.TemporaryDirectory() as folder:
        export = getattr(bridge.hf, f"export_{kind}")
        export(model, tokenizer=processor, output_dir=folder, options=options, **settings).close()
        with contextlib.ExitStack() as stack:
            lm = getattr(bridge.hf, f"load_{kind}")(folder, BACKEND)
            stack.callback(lm.close)
            if settings.get("precision") and not HAS_GPU:
                # onnxruntime itself would compute in float32, and hide an overflow.
                for engine in (lm.engine, lm.encoder.engine):
                    graph = graph_fixes.load(engine.path / "model.onnx")
                    engine.run = stack.enter_context(
                        running(graph, engine.signature, engine.profiles)
                    )
            yield lm, hf.AutoProcessor.from_pretrained(folder)


def long_prompt(name, **how):
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with served(model, name, max_batch=3, max_length=1024, **how) as (lm, tokenizer):
        tokenizer.pad_token = tokenizer.eos_token
        long = tokenizer(STORY * 12, truncation=True, max_length=900, return_tensors="pt")
        assert long.input_ids.shape == (1, 900)
        short = tokenizer(TEXTS, padding=True, padding_side="left", return_tensors="pt")
        for inputs in (long, short):
            assert_same_tokens(model, lm, inputs, max_new_tokens=30, do_sample=False)
    return "the same 30 tokens after a prompt of 900, and after three short ones"


def translation(name, **how):
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    with served(model, name, max_batch=6, max_length=64, **how) as (lm, tokenizer):
        asked = [f"translate English to German: {text}" for text in TEXTS]
        inputs = tokenizer(asked, padding=True, return_tensors="pt")
        assert_same_tokens(model, lm, inputs, max_new_tokens=40)
        assert_same_tokens(model, lm, inputs, max_new_tokens=40, num_beams=2)
        inputs = tokenizer(f"summarize: {STORY * 2}", return_tensors="pt")
        assert_same_tokens(model, lm, inputs, max_new_tokens=30)
    return "the same translations, greedy and with beams, and the same summary"


def summary(name):
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    assert model.generation_config.num_beams == 4
    with served(model, name, max_batch=8, max_source_length=256, max_length=142) as (lm, tokenizer):
        inputs = tokenizer([STORY, STORY + " ".join(TEXTS)], padding=True, return_tensors="pt")
        assert_same_tokens(model, lm, inputs)
    return "the same two summaries, with the model's own four beams"


def transcription(name, **how):
    model, sounds = hf.WhisperForConditionalGeneration.from_pretrained(name), speech()
    with served(model, name, max_batch=2, **how) as (lm, processor):

        def heard(audio, **settings):
            settings |= {"return_tensors": "pt", "return_attention_mask": True}
            return processor(audio, sampling_rate=SAMPLE_RATE, **settings)

        assert_same_tokens(model, lm, heard(sounds[:2]))
        assert_same_tokens(model, lm, heard(sounds[0]), language="de", task="translate")
        assert_same_tokens(model, lm, heard(sounds[2]), language="en", return_timestamps=True)
        pause = np.zeros(7 * SAMPLE_RATE, np.float32)
        long = np.concatenate([part for sound in (*sounds, sounds[0]) for part in (sound, pause)])
        assert len(long) > 35 * SAMPLE_RATE
        inputs = heard([long, sounds[0]], truncation=False, padding="longest")
        settings = {"return_timestamps": True, "condition_on_prev_tokens": True}
        assert_same_tokens(model, lm, inputs, language="en", **settings)
    return "the same tokens with a detected language, a task, timestamps and over 30 seconds"


def reading(name):
    from PIL import Image, ImageDraw

    model, lines = hf.VisionEncoderDecoderModel.from_pretrained(name), []
    for text in ("TOTAL 12.50 EUR", "Platform 7, gate B"):
        lines.append(Image.new("RGB", (340, 56), "white"))
        ImageDraw.Draw(lines[-1]).text((8, 8), text, "black", font_size=34)
    settings = {"max_batch": 2, "max_length": 32, "processors": hf.TrOCRProcessor}
    with served(model, name, **settings) as (lm, processor):
        assert_same_tokens(model, lm, processor(lines, return_tensors="pt"), max_new_tokens=20)
    return "the same tokens for two printed lines"

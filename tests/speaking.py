"""A published Piper voice says a sentence, as it does on onnxruntime."""

import json
import subprocess
import unicodedata
from pathlib import Path

import numpy as np
import onnxruntime

from models import convert
from samples import TEXTS

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def phonemes_of(text):
    command = ["espeak-ng", "-q", "--ipa", "-v", "en-us", text]
    return ", ".join(subprocess.check_output(command, text=True).strip().splitlines()) + "."


def voice(repository):
    from huggingface_hub import hf_hub_download

    hf_hub_download(repository, f"{VOICE}.json")
    return check(Path(hf_hub_download(repository, VOICE)), "\n".join(map(phonemes_of, TEXTS[:2])))


def check(path, sentences):
    """The first line of `sentences` is the example."""
    config = json.loads(Path(f"{path}.json").read_bytes())

    def call(phonemes):
        symbols = f"^_{'_'.join(unicodedata.normalize('NFD', phonemes))}_$"
        ids = np.int64([[config["phoneme_id_map"][symbol][0] for symbol in symbols]])
        # The scales are those of the noise, the pace and the noise of durations.
        return {
            "input": ids,
            "input_lengths": np.int64(ids.shape[1:]),
            "scales": np.float32([0, 1, 0]),
        }

    calls = [call(line) for line in sentences.splitlines()]
    profiles = {"batch_size": 1, "phonemes": (3, calls[0]["input"].shape[1], 160)}
    engine = convert(path, kwargs=calls[0], profiles=profiles, options={"max_data_size": 600})
    print(engine.report)
    reference, found = onnxruntime.InferenceSession(path), []
    for each in calls:
        [expected], actual = reference.run(None, each), np.asarray(engine(**each))
        assert actual.shape == expected.shape, (actual.shape, expected.shape)
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        assert error < 5e-3, error
        found.append(f"{actual.size / config['audio']['sample_rate']:.1f} s within {error:.0e}")
    return f"speaks {' and '.join(found)} of onnxruntime's waveform"

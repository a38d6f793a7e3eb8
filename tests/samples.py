"""Sentences, as text and as synthesised speech."""

import subprocess
import tempfile
import wave

import numpy as np

TEXTS = [
    "The train to the coast leaves at seven, unless it snows.",
    "Good morning.",
    "She put the kettle on, opened the window, and listened to the rain on the roof for a while.",
]
SAMPLE_RATE = 16000


def speech() -> list[np.ndarray]:
    found = []
    for text in TEXTS:
        with tempfile.NamedTemporaryFile(suffix=".wav") as file:
            subprocess.run(["espeak-ng", "-w", file.name, text], check=True)
            with wave.open(file.name) as sound:
                samples = np.frombuffer(sound.readframes(sound.getnframes()), np.int16) / 2**15
                places = np.arange(0, len(samples), sound.getframerate() / SAMPLE_RATE)
        found.append(np.interp(places, np.arange(len(samples)), samples).astype(np.float32))
    return found

"""The zoo's models by library. Each is made when it is asked for, with random weights."""

from zoo_models import audio, graphs, hub, vision

LIBRARIES = {
    "torchvision": vision.TORCHVISION,
    "timm": vision.TIMM,
    "torchaudio": audio.MODELS,
    "PyG": graphs.MODELS,
    "transformers": hub.MODELS,
}
MODELS = {
    f"{library}/{name}": make for library, own in LIBRARIES.items() for name, make in own.items()
}

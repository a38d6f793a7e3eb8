"""The small ones. `scripts/pretrained` has the others, and verifies each conversion too."""

import shutil

import pytest

import pretrained_generation as checks
from models import HAS_GPU

pytestmark = [
    pytest.mark.skipif(HAS_GPU, reason="TF32 may tip a near tie; see scripts/pretrained"),
    pytest.mark.filterwarnings("ignore:.*is not verified"),
]


def test_a_prompt_of_900_tokens():
    checks.long_prompt("openai-community/gpt2", verify=False)


def test_t5():
    checks.translation("google-t5/t5-small", verify=False)


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs the program espeak-ng")
def test_whisper():
    checks.transcription("openai/whisper-tiny", verify=False)

"""The pipeline example, run as a user runs it: Whisper hears what Piper said."""

import re
import shutil

import aionn
from tests.test_examples import example

SENTENCE = "Please bring a warm coat, because the weather is very cold today."
WHISPER_FILES = [
    "onnx/encoder_model.onnx",
    "onnx/decoder_model_merged.onnx",
    "generation_config.json",
    "tokenizer.json",
]


def words(text):
    return re.findall(r"[a-z]+", text.lower())


def test_it_transcribes_speech(tmp_path):
    spoken = example("speak.py", SENTENCE, "--output", tmp_path / "speech.wav")
    assert spoken.returncode == 0, spoken.stderr
    result = example("pipeline.py", tmp_path / "speech.wav")
    assert result.returncode == 0, result.stderr
    said, heard = words(SENTENCE), words(result.stdout)
    # Piper's voice varies from run to run, so a word or two may be misheard.
    assert len(set(said) - set(heard)) <= 2, result.stdout
    assert abs(len(heard) - len(said)) <= 2, result.stdout


async def test_a_failure_of_its_first_stage_reaches_the_end(tmp_path):
    (tmp_path / "onnx").mkdir()
    for name in WHISPER_FILES:
        shutil.copyfile(await aionn.download(f"hf://Xenova/whisper-tiny/{name}"), tmp_path / name)
    result = example("pipeline.py", tmp_path / "absent.wav", "--model", tmp_path)
    assert result.returncode == 1
    _, message = result.stderr.splitlines()
    assert message.startswith("error: a dependency failed")
    assert "absent.wav" in message


def test_a_missing_model_gets_a_message():
    result = example("pipeline.py", "--model", "absent")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("error: ")

"""The examples for sequences, run as a user runs them: Whisper and Silero hear what Piper said."""

import re
import shutil

import pytest

import aionn
from tests.test_examples import example
from tests.zoo import catalogue, store

SENTENCE = "Please bring a warm coat, because the weather is very cold today."
WHISPER_FILES = [
    "onnx/encoder_model.onnx",
    "onnx/decoder_model_merged.onnx",
    "generation_config.json",
    "tokenizer.json",
]


def words(text):
    return re.findall(r"[a-z]+", text.lower())


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    spoken = example(
        "speak.py", SENTENCE, "--output", path := tmp_path_factory.mktemp("speech") / "speech.wav"
    )
    assert spoken.returncode == 0, spoken.stderr
    return path


def test_many_microphones_hear_the_speech(speech):
    model = store.exported(catalogue.BY_NAME["silero-speech-state-silero-vad-6"])
    result = example("voice.py", speech, "--copies", "50", "--model", model)
    assert result.returncode == 0, result.stderr
    spoken, whole, chunks, runs = map(float, re.findall(r"(?<=\s)[\d.]+(?= )", result.stdout))
    assert 0.6 * whole < spoken < whole
    assert chunks > 5 * runs


def test_chat_answers():
    result = example("chat.py", store.exported(catalogue.SMOL).parent, "What is the capital of France?")
    assert result.returncode == 0, result.stderr
    assert "Paris" in result.stdout


def test_it_transcribes_speech(speech):
    result = example("pipeline.py", speech)
    assert result.returncode == 0, result.stderr
    said, heard = words(SENTENCE), words(result.stdout)
    # Piper's voice varies from run to run, so a word or two may be misheard.
    assert len(set(said) - set(heard)) <= 2, result.stdout
    assert abs(len(heard) - len(said)) <= 2, result.stdout


async def test_it_takes_a_local_folder_and_names_a_missing_recording(tmp_path):
    (tmp_path / "onnx").mkdir()
    for name in WHISPER_FILES:
        shutil.copyfile(await aionn.download(f"hf://Xenova/whisper-tiny/{name}"), tmp_path / name)
    result = example("pipeline.py", tmp_path / "absent.wav", "--model", tmp_path)
    assert result.returncode == 1
    _, message = result.stderr.splitlines()
    assert message.startswith("error: ")
    assert "absent.wav" in message


def test_a_missing_model_gets_a_message():
    result = example("pipeline.py", "--model", "absent")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("error: ")

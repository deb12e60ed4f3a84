"""The examples, run as a user runs them."""

import shutil
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

import aionn

EXAMPLES = Path(__file__).parents[1] / "examples"


def example(name, *arguments):
    return subprocess.run([sys.executable, EXAMPLES / name, *arguments], capture_output=True, text=True)


def best_matches(result):
    assert result.returncode == 0, result.stderr
    rows = [line.split(maxsplit=1) for line in result.stdout.splitlines()]
    return [(float(similarity), article) for similarity, article in rows]


def test_search_finds_an_article_that_shares_no_word_with_the_query():
    (best, article), (second, _), (third, _) = best_matches(
        example("semantic_search.py", "I was charged twice")
    )
    assert article.startswith("Duplicate payments")
    assert 1 > best > second >= third
    assert best == pytest.approx(0.35, abs=0.015)


async def copy_minilm(folder):
    (folder / "onnx").mkdir()
    for name in ("onnx/model.onnx", "tokenizer.json", "config.json"):
        shutil.copyfile(await aionn.download(f"hf://Xenova/all-MiniLM-L6-v2/{name}"), folder / name)


async def test_search_takes_a_local_folder_and_needs_no_query(tmp_path):
    await copy_minilm(tmp_path)
    assert "password" in best_matches(example("semantic_search.py", "--model", tmp_path))[0][1]


def test_speak_writes_speech(tmp_path):
    path = tmp_path / "speech.wav"
    result = example("speak.py", "The ship sails at seven. Please bring a warm coat.", "--output", path)
    assert result.returncode == 0, result.stderr
    with wave.open(str(path)) as wav:
        rate = wav.getframerate()
        assert (wav.getnchannels(), wav.getsampwidth(), rate) == (1, 2, 22050)
        samples = np.frombuffer(wav.readframes(wav.getnframes()), np.int16) / 32768

    assert 2 < len(samples) / rate < 7
    assert 0.1 < np.abs(samples).max() < 1
    # Speech, unlike noise or a tone, has loud and silent stretches, and the pitch of a voice when loud.
    frames = samples[: len(samples) // 1024 * 1024].reshape(-1, 1024)
    loudness = frames.std(axis=1)
    assert np.quantile(loudness, 0.9) > 10 * np.quantile(loudness, 0.1)
    loud = frames[loudness > np.quantile(loudness, 0.7)]
    correlation = np.fft.irfft(np.abs(np.fft.rfft(loud, 2048)) ** 2)
    at_voice_pitch = correlation[:, rate // 400 : rate // 120].max(axis=1) / correlation[:, 0]
    assert np.median(at_voice_pitch) > 0.4


@pytest.mark.parametrize(("name", "option"), [("semantic_search.py", "--model"), ("speak.py", "--voice")])
def test_a_missing_model_gets_a_message(name, option):
    result = example(name, option, "absent")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("error: ")
    assert "Traceback" not in result.stderr

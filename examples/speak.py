"""Turn text into a WAV file with a Piper voice.

python examples/speak.py "Hello from a neural network." --output hello.wav
"""

import argparse
import asyncio
import json
import os
import sys
import wave
from pathlib import Path

# Piper's package imports ONNX Runtime, perhaps before aionn can turn its telemetry off.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
from piper import PhonemeType, PiperConfig
from piper.phoneme_ids import phonemes_to_ids
from piper.phonemize_espeak import EspeakPhonemizer

import aionn

HUB_VOICE = "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PAUSE_SECONDS = 0.25


async def locate(source: str) -> Path:
    return await aionn.download(source) if source.startswith("hf://") else Path(source)


def phoneme_ids(text: str, config: PiperConfig) -> list[list[int]]:
    """One list of ids for each sentence, by way of the espeak-ng that Piper's package bundles."""
    if config.phoneme_type is not PhonemeType.ESPEAK:
        raise ValueError(f"this example takes voices with espeak phonemes, not {config.phoneme_type.value}")
    sentences = EspeakPhonemizer().phonemize(config.espeak_voice, text, config.vowel_clusters)
    if not any(sentences):
        raise ValueError("the text has nothing to say aloud")
    return [phonemes_to_ids(sentence, config.phoneme_id_map) for sentence in sentences if sentence]


async def say(model: aionn.CompiledModel, config: PiperConfig, ids: list[int]) -> np.ndarray:
    """The samples of one sentence, and a pause."""
    scales = [config.noise_scale, config.length_scale, config.noise_w_scale]
    speaker = {"sid": [config.default_speaker_id]} if "sid" in model.inputs else {}
    outputs = await model(input=[ids], input_lengths=[len(ids)], scales=scales, **speaker)
    return np.pad(outputs["output"].ravel(), (0, int(PAUSE_SECONDS * config.sample_rate)))


async def speak(text: str, voice: str) -> tuple[np.ndarray, int]:
    """The samples of `text`, and their rate."""
    model = await aionn.load(await locate(voice))
    settings = await asyncio.to_thread((await locate(f"{voice}.json")).read_bytes)
    config = PiperConfig.from_dict(json.loads(settings))
    sentences = await asyncio.to_thread(phoneme_ids, text, config)

    # All sentences at once: the engine spreads them over the cores, and gather keeps their order.
    spoken = await asyncio.gather(*(say(model, config, ids) for ids in sentences))
    return np.concatenate(spoken), config.sample_rate


def write_wav(path: Path, samples: np.ndarray, rate: int) -> None:
    with path.open("wb") as file, wave.open(file, "wb") as wav:
        wav.setnchannels(1)
        wav.setsampwidth(2)
        wav.setframerate(rate)
        wav.writeframes((samples.clip(-1, 1) * 32767).astype(np.int16).tobytes())


def main() -> None:
    parser = argparse.ArgumentParser(description="Turn text into a WAV file.")
    parser.add_argument("text", nargs="*", default=["Hello! The event loop kept running while I said this."])
    parser.add_argument("--output", type=Path, default="speech.wav", help="default: %(default)s")
    parser.add_argument(
        "--voice",
        default=HUB_VOICE,
        metavar="MODEL",
        help="a Piper .onnx file with its .onnx.json beside it (default: %(default)s, a 64 MB download)",
    )
    arguments = parser.parse_args()
    print(f"Speaking with {arguments.voice}", file=sys.stderr)
    try:
        samples, rate = asyncio.run(speak(" ".join(arguments.text), arguments.voice))
        write_wav(arguments.output, samples, rate)
    except (aionn.AionnError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(f"Wrote {len(samples) / rate:.1f} s of speech to {arguments.output}")


if __name__ == "__main__":
    main()

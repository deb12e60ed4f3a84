"""Transcribe a WAV file with Whisper: its encoder and its decoder, chained by fences through a Memory.

python examples/speak.py "The ship sails at seven." && python examples/pipeline.py speech.wav
"""

import argparse
import asyncio
import json
import sys
import wave
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import aionn

HUB_FOLDER = "hf://Xenova/whisper-tiny"
RATE, SECONDS, WINDOW, HOP, BANDS, FRAMES = 16000, 30, 400, 160, 80, 3000


async def locate(folder: str, name: str) -> Path:
    return await aionn.download(f"{folder}/{name}") if folder.startswith("hf://") else Path(folder, name)


def read_wav(path: Path) -> np.ndarray:
    """Its samples as one channel at Whisper's rate."""
    with path.open("rb") as file, wave.open(file) as wav:
        count, rate = wav.getnframes(), wav.getframerate()
        if wav.getsampwidth() != 2 or not 0 < count <= SECONDS * rate:
            raise ValueError(f"{path} must hold 16-bit samples, and at most {SECONDS} seconds of them")
        samples = np.frombuffer(wav.readframes(count), "<i2").reshape(-1, wav.getnchannels()).mean(axis=1)
    resampled = np.fft.irfft(np.fft.rfft(samples, norm="forward"), count * RATE // rate, norm="forward")
    return resampled / 32768


def mel_filters() -> np.ndarray:
    """Triangles of equal area, evenly spaced below 1 kHz and logarithmically above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, BANDS + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.stack([np.interp(hertz, three, [0, 2 / np.ptp(three), 0]) for three in corners])


def fill_spectrogram(path: Path, features: np.ndarray) -> None:
    samples = read_wav(path)
    padded = np.pad(np.pad(samples, (0, RATE * SECONDS - len(samples))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP][:FRAMES]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(mel_filters() @ power.T, 1e-10))
    features[0] = (np.maximum(levels, levels.max() - 8) + 4) / 4


def first_inputs(decoder: aionn.CompiledModel, heard: aionn.Memory, prompt: list[int]) -> dict:
    empty_cache = {
        name: np.empty((1, spec.shape[1], 0, spec.shape[3]), spec.dtype)
        for name, spec in decoder.inputs.items()
        if name.startswith("past_key_values.")
    }
    return {"input_ids": [prompt], "encoder_hidden_states": heard, "use_cache_branch": [False], **empty_cache}


async def decode(decoder: aionn.CompiledModel, inputs: dict, outputs: aionn.Outputs, settings: dict) -> list:
    """The likeliest token, again and again, from the outputs of the decoder's first run on."""
    tokens = []
    async with decoder.burst() as burst:
        while len(tokens) < settings["max_length"] // 2:
            scores = outputs["logits"][0, -1]
            scores[settings["suppress_tokens"]] = -np.inf
            if (token := int(scores.argmax())) == settings["eos_token_id"]:
                break
            # Only the first run computes the keys and values of the audio.
            cache = {
                name.replace("present", "past_key_values"): value
                for name, value in outputs.items()
                if name.startswith("present.") and (".decoder." in name or not tokens)
            }
            tokens.append(token)
            inputs = inputs | cache | {"input_ids": [[token]], "use_cache_branch": [True]}
            outputs = await burst.run(inputs)
    return tokens


async def transcribe(path: Path, folder: str, language: str) -> str:
    settings = json.loads(await asyncio.to_thread((await locate(folder, "generation_config.json")).read_text))
    if (language_token := settings["lang_to_id"].get(f"<|{language}|>")) is None:
        raise ValueError(f"Whisper knows no language {language!r}. Give a code such as en, de or ja.")
    prompt = [
        settings["decoder_start_token_id"],
        language_token,
        settings["task_to_id"]["transcribe"],
        settings["no_timestamps_token_id"],
    ]
    async with aionn.Engine() as engine:
        encoder = await engine.load(await locate(folder, "onnx/encoder_model.onnx"))
        decoder = await engine.load(await locate(folder, "onnx/decoder_model_merged.onnx"))

        # What the encoder heard stays where the two models run: on their device, or else on the host.
        roles = [encoder.outputs["last_hidden_state"], decoder.inputs["encoder_hidden_states"]]
        heard = await engine.allocate(roles, shape=(1, FRAMES // 2, None))
        features = np.empty((1, BANDS, FRAMES), np.float32)
        inputs = first_inputs(decoder, heard, prompt)

        # Three stages, queued at once. Each reads its input only when the one before has signalled,
        # and a failure, such as a missing file, travels to the end of the chain.
        filled = asyncio.create_task(asyncio.to_thread(fill_spectrogram, path, features))
        encoding = encoder.execution({"input_features": features}, {"last_hidden_state": heard})
        encoded = encoding.start_compute_with_dependencies([filled])
        decoded = decoder.execution(inputs).start_compute_with_dependencies([encoded])

        tokens = await decode(decoder, inputs, await decoded, settings)
    vocabulary = await locate(folder, "tokenizer.json")
    tokenizer = await asyncio.to_thread(lambda: Tokenizer.from_str(vocabulary.read_text("utf-8")).compile())
    return tokenizer.decode(tokens).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description="Transcribe up to 30 seconds of speech.")
    parser.add_argument("wav", type=Path, nargs="?", default="speech.wav", help="default: %(default)s")
    parser.add_argument("--language", default="en", metavar="CODE", help="default: %(default)s")
    parser.add_argument(
        "--model",
        default=HUB_FOLDER,
        metavar="FOLDER",
        help="a multilingual Whisper with 80 mel bands, laid out like %(default)s (the default, 154 MB)",
    )
    arguments = parser.parse_args()
    print(f"Transcribing {arguments.wav} with {arguments.model}", file=sys.stderr)
    try:
        print(asyncio.run(transcribe(arguments.wav, arguments.model, arguments.language)))
    except (aionn.AionnError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

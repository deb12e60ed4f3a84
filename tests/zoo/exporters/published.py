"""Files that their makers ship in a package."""

import importlib.metadata
import shutil


def export(entry, path):
    package = importlib.metadata.distribution("silero-vad")
    shutil.copy(package.locate_file("silero_vad/data/silero_vad.onnx"), path)

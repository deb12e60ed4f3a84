"""Export the named entries, each to FOLDER/NAME/model.onnx: python -m tests.zoo.exporters FOLDER NAME ..."""

import importlib
import sys
import tempfile
from pathlib import Path

from tests.zoo import catalogue

MODULES = {
    **dict.fromkeys(catalogue.ALL, "with_torch"),
    **dict.fromkeys(catalogue.COMMANDS, "with_command"),
    catalogue.OPTIMUM: "with_optimum",
    catalogue.SKL2ONNX: "tables",
    catalogue.ONNXMLTOOLS: "tables",
    catalogue.GENAI: "with_genai",
    catalogue.SILERO_5: "published",
    catalogue.SILERO_6: "published",
}


def main(folder, *names):
    for name in names:
        entry = catalogue.BY_NAME[name]
        module = importlib.import_module(f"{__package__}.{MODULES[entry.exporter]}")
        # Renamed when it is whole, so that an interrupted export is not taken for a model.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            (made := Path(scratch, name)).mkdir()
            module.export(entry, made / "model.onnx")
            made.rename(Path(folder, name))


main(*sys.argv[1:])

"""The export commands of the manual, for models with real weights."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.zoo.catalogue import COMMANDS


def export(entry, path):
    program, *arguments = COMMANDS[entry.exporter].format(repo=entry.architecture, folder=path.parent).split()
    with tempfile.TemporaryDirectory() as scratch:  # The model builder leaves a cache where it runs.
        subprocess.run([Path(sys.executable).with_name(program), *arguments], check=True, cwd=scratch)

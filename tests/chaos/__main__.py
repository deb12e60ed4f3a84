import argparse
import asyncio
import json
import sys

from tests import chaos
from tests.chaos.run import run

parser = argparse.ArgumentParser(description=chaos.__doc__)
parser.add_argument("--seconds", type=float, default=60)
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()
summary = asyncio.run(run(arguments.seconds, arguments.seed))
print(json.dumps(summary, indent=1))
sys.exit(bool(summary["violations"]))

"""What the peers' servers share. They run in their own environments, without aionn."""

import json
import os

import numpy as np
import onnxruntime
import orjson

HOST = "127.0.0.1"
SETTINGS = json.loads(os.environ["BENCHMARK_SETTINGS"])


def _padded(rows, dtype):
    longest = max(map(len, rows))
    return np.array([row if len(row) == longest else row + [0] * (longest - len(row)) for row in rows], dtype)


class Model:
    def __init__(self):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = SETTINGS["threads"]
        # Spinning threads would take the cores from the server's own processes.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = onnxruntime.InferenceSession(SETTINGS["model"], options, ["CPUExecutionProvider"])
        self.dtypes = {
            entry.name: np.int64 if "int64" in entry.type else np.float32
            for entry in self.session.get_inputs()
        }

    def run(self, requests):
        """The answer, as JSON, to each request: a dict of input names to one row."""
        inputs = {
            name: _padded([row[name] for row in requests], dtype) for name, dtype in self.dtypes.items()
        }
        (rows,) = self.session.run(None, inputs)
        return [orjson.dumps({"y": row}, option=orjson.OPT_SERIALIZE_NUMPY) for row in rows]

import json
import sys
from pathlib import Path

import mlserver
from common import HOST, SETTINGS, Model
from mlserver.cli import main
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Runtime(mlserver.MLModel):
    async def load(self):
        self.session = Model().session
        return True

    async def predict(self, payload):
        inputs = {entry.name: NumpyCodec.decode_input(entry) for entry in payload.inputs}
        (rows,) = self.session.run(None, inputs)
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("y", rows)])


if __name__ == "__main__":
    server = dict(zip(("http_port", "grpc_port", "metrics_port"), SETTINGS["ports"], strict=True)) | {
        "host": HOST,
        "debug": False,
        "gzip_enabled": False,
        "metrics_endpoint": None,
        # 0 runs the model in the server's own process, which saves a hop.
        "parallel_workers": 0 if SETTINGS["workers"] == 1 else SETTINGS["workers"],
    }
    model = {
        "name": "m",
        "implementation": "with_mlserver.Runtime",
        "max_batch_size": SETTINGS["batch"],
        "max_batch_time": SETTINGS["wait_ms"] / 1000,
    }
    Path("settings.json").write_text(json.dumps(server))
    Path("model-settings.json").write_text(json.dumps(model))
    sys.argv[1:] = ["start", "."]
    main()

import sys

import mosec
import orjson
from common import HOST, SETTINGS, Model


class Worker(mosec.Worker):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def deserialize(self, data):
        return orjson.loads(data)

    def forward(self, data):
        return self.model.run(data) if isinstance(data, list) else self.model.run([data])[0]

    def serialize(self, data):
        return data


if __name__ == "__main__":
    sys.argv += ["--address", HOST, "--port", str(SETTINGS["ports"][0]), "--timeout", "30000"]
    sys.argv += ["--log-level", "warning"]
    server = mosec.Server()
    server.append_worker(
        Worker,
        num=SETTINGS["workers"],
        max_batch_size=SETTINGS["batch"],
        max_wait_time=SETTINGS["wait_ms"],
        route="/infer",
    )
    server.run()

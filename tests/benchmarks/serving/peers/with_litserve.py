import litserve
from common import HOST, SETTINGS, Model
from fastapi import Response


class Api(litserve.LitAPI):
    def setup(self, device):
        self.model = Model()

    def batch(self, inputs):
        return inputs

    def predict(self, inputs):
        return self.model.run(inputs) if isinstance(inputs, list) else self.model.run([inputs])[0]

    def encode_response(self, output):
        return Response(output, media_type="application/json")


if __name__ == "__main__":
    api = Api(max_batch_size=SETTINGS["batch"], batch_timeout=SETTINGS["wait_ms"] / 1000, api_path="/infer")
    server = litserve.LitServer(
        api, accelerator="cpu", workers_per_device=SETTINGS["workers"], fast_queue=True
    )
    server.run(
        host=HOST,
        port=SETTINGS["ports"][0],
        generate_client_file=False,
        log_level="warning",
        access_log=False,
    )

"""KServe's clients against a server with the model `log`. It runs in the clients' environment."""

import asyncio
import sys

import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig

X = np.float32([[1, 0], [-1, np.e]])


def request(*, binary):
    given = InferInput("x", list(X.shape), "FP32")
    given.set_data_from_numpy(X, binary_data=binary)
    return InferRequest("log", [given])


def check(response):
    np.testing.assert_allclose(response.outputs[0].as_numpy(), [[0, -np.inf], [np.nan, 1]], atol=1e-6)


async def main(url, address):
    rest, grpc = InferenceRESTClient(RESTConfig(protocol="v2")), InferenceGRPCClient(address)
    assert await rest.is_server_live(url)
    assert await rest.is_server_ready(url)
    assert await rest.is_model_ready(url, "log")
    assert await grpc.is_server_ready()
    assert await grpc.is_model_ready("log")
    for binary in (False, True):
        check(await rest.infer(url, request(binary=binary), model_name="log"))
        check(await grpc.infer(request(binary=binary)))
    await rest.close()
    await grpc.close()


asyncio.run(main(*sys.argv[1:]))

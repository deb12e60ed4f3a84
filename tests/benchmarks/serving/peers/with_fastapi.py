import asyncio

import orjson
import uvicorn
from common import HOST, SETTINGS, Model
from fastapi import FastAPI, Request, Response


def create_app():
    app, model = FastAPI(), Model()

    @app.post("/infer")
    async def infer(request: Request):
        (answer,) = await asyncio.to_thread(model.run, [orjson.loads(await request.body())])
        return Response(answer, media_type="application/json")

    return app


if __name__ == "__main__":
    uvicorn.run(
        "with_fastapi:create_app",
        factory=True,
        host=HOST,
        port=SETTINGS["ports"][0],
        workers=SETTINGS["workers"],
        access_log=False,
        proxy_headers=False,
        log_level="warning",
    )

"""The route that a user would write: the guard, called once a request. Takes GUARD MODEL."""

import socket
import sys

import uvicorn
from fastapi import FastAPI, UploadFile
from PIL import Image

import meetsafe
from meetsafe.guard.core import judge_of

app = FastAPI()


@app.post("/v1/scan")
def scan(image: UploadFile) -> dict[str, object]:
    verdict = guard(Image.open(image.file))
    return {"results": list(verdict.rows(judge_of(guard).scorer.classifier.classes))}


if __name__ == "__main__":
    guard = meetsafe.load(*sys.argv[1:3])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
        uvicorn.Server(uvicorn.Config(app, access_log=False, log_level="warning")).run([listener])

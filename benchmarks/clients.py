"""Servers of our own on loopback, and 32 clients so light that they leave them the processor."""

import asyncio
import json
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

CLIENTS = 32

# A request's bytes, and whether to hang up after them without waiting for an answer.
Request = tuple[bytes, bool]


@contextmanager
def serving(*words: object) -> Iterator[int]:
    """The port of a Python command that prints its address."""
    with subprocess.Popen([sys.executable, *map(str, words)], stderr=subprocess.PIPE) as process:
        try:
            yield next(int(m[1]) for line in process.stderr if (m := re.search(rb"1:(\d+)$", line)))
        finally:
            process.terminate()


def upload(name: str, content: bytes) -> bytes:
    head = f'--limit\r\nContent-Disposition: form-data; name="image"; filename="{name}"\r\n\r\n'
    return head.encode() + content + b"\r\n--limit--\r\n"


def post(body: bytes, length: int | None = None) -> bytes:
    head = "POST /v1/scan HTTP/1.1\r\nHost: localhost\r\n"
    head += "Content-Type: multipart/form-data; boundary=limit\r\n"
    return f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body


def send_all(port: int, requests: Iterable[Request]) -> list[tuple[int, Any]]:
    """Each request's status and JSON; status 0 where the client hung up."""
    waiting, answers = enumerate(requests), {}

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for place, (request, hangs_up) in waiting:
            writer.write(request)
            answers[place] = 0, None
            if not hangs_up:
                head = await reader.readuntil(b"\r\n\r\n")
                length = int(re.search(rb"content-length: (\d+)", head)[1])
                answers[place] = int(head.split()[1]), json.loads(await reader.readexactly(length))
            if answers[place][0] != 200:
                writer.close()
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.close()

    async def everyone() -> None:
        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    asyncio.run(everyone())
    return [answers[place] for place in sorted(answers)]

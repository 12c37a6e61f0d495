import asyncio
import io
import threading

import pytest
import uvicorn
from helpers import picture

from meetsafe.service import batcher, connections
from meetsafe.service.fair_queue import FairQueue
from meetsafe.service.intake import File


def upload(image, side=28):
    picture(image).resize((side, side)).save(file := io.BytesIO(), "BMP")
    return File(f"{side}.bmp", file.getvalue(), side * side)


def test_a_small_job_overtakes_large_ones_at_any_point():
    async def check():
        queue = FairQueue()
        for _ in range(24):
            queue.put([("large", 1000)])
        for _ in range(23):
            assert await queue.get() == "large"
            queue.put([("small", 1)])
            assert await queue.get() == "small"

    asyncio.run(check())


def test_a_stream_of_small_jobs_does_not_starve_a_large_one():
    async def served():
        queue = FairQueue()
        queue.put([("large", 2)] * 5)
        return [queue.put([("small", 1)]) or await queue.get() for _ in range(250)]

    assert asyncio.run(served()).count("large") == 5


def running(guard, scenario, on_judged=lambda rows: None):
    async def run():
        worker = asyncio.create_task((made := batcher.Batcher(guard, on_judged)).run())
        try:
            return await asyncio.wait_for(scenario(made), 30)
        finally:
            worker.cancel()

    return asyncio.run(run())


def test_a_small_request_is_answered_while_large_photos_are_decoded(guard, fresh, monkeypatch):
    released, decode = threading.Event(), batcher.Batcher._decode
    monkeypatch.setattr(batcher.Batcher, "_decode", lambda *a: released.wait(60) and decode(*a))
    files = [upload(fresh[0], 900), upload(fresh[1]), upload(fresh[2], 700)]
    files.append(File("broken", files[0].content[:2000], 900 * 900))

    async def scenario(made):
        large = asyncio.create_task(made.rows(files))
        await asyncio.sleep(0)
        try:
            (small,) = await made.rows([upload(fresh[3])])
            assert not large.done()
        finally:
            released.set()
        return small, await large

    small, (*rows, broken) = running(guard, scenario)
    expected = guard([picture(fresh[n]).resize((s, s)) for n, s in enumerate([900, 28, 700, 28])])
    scores = [row["score"] for row in [*rows, small]]
    assert scores == pytest.approx(expected.score.tolist(), abs=1e-3)
    assert broken.keys() == {"file", "error"}


def test_a_small_request_is_judged_before_earlier_ones_with_many_images(guard, fresh):
    judged = []

    async def scenario(made):
        many = [made.rows([upload(fresh[0])] * 64) for _ in range(4)]
        await asyncio.gather(*many, made.rows([upload(fresh[1], 30)]))

    running(guard, scenario, judged.append)
    assert "30.bmp" in [row["file"] for row in judged[0]]
    assert sum(map(len, judged)) == 257


def test_idle_and_half_sent_connections_are_closed_but_slow_replies_arrive(monkeypatch):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.3)
    whole, half = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", b"GET / HTTP/1.1\r\nHo"

    async def slow(scope, receive, send):
        await asyncio.sleep(0.6)
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    async def replies(port, requests, rest):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        received = b""
        for _ in range(requests):
            writer.write(whole)
            received += await reader.readuntil(b"\r\n\r\n")
        writer.write(rest)
        received += await asyncio.wait_for(reader.read(), 4)
        writer.close()
        return received.count(b"204 No Content")

    async def run():
        protocol = connections.HeaderTimeoutProtocol
        server = uvicorn.Server(
            uvicorn.Config(slow, port=0, http=protocol, lifespan="off", log_config=None)
        )
        serving = asyncio.create_task(server.serve())
        while not server.started:
            await asyncio.sleep(0.01)
        port = server.servers[0].sockets[0].getsockname()[1]
        try:
            cases = [(0, b""), (0, half), (1, b""), (2, half)]
            return await asyncio.gather(*(replies(port, *case) for case in cases))
        finally:
            server.should_exit = True
            await serving

    assert asyncio.run(run()) == [0, 0, 1, 2]

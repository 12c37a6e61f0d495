import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from helpers import fit, picture
from PIL import Image
from service_helpers import animation, bearer, client_of, metrics, noised, png, scan

from meetsafe.guard.judge import Judge
from meetsafe.service import batcher, schema
from meetsafe.service.limits import Limits

MULTIPART = {"content-type": "multipart/form-data; boundary=b"}
HEAD = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'


@pytest.fixture
def client(guard):
    with client_of(guard, scores=True, limits=Limits(body=200_000, images=4, pixels=10**6)) as made:
        yield made


@contextmanager
def serving(guard_file, model_name):
    words = [
        sys.executable,
        "-m",
        "meetsafe",
        "serve",
        guard_file,
        "--model",
        model_name,
        "--port=0",
    ]
    environment = os.environ | {"MEETSAFE_TOKEN": ""}
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield process, re.search(r"http://\S+", process.stderr.readline())[0]
        finally:
            process.kill()


@pytest.fixture(scope="module")
def url(guard_file, model_name):
    with serving(guard_file, model_name) as (_, address):
        yield address


def test_concurrent_requests_each_get_their_own_answer(url, guard, fresh):
    verdict = guard(fresh[:192])
    with httpx.Client(base_url=url, timeout=60) as client, ThreadPoolExecutor(32) as pool:
        replies = pool.map(lambda images: scan(client, *map(png, images)), fresh[:192].split(2))
        rows = [row for reply in replies for row in reply.json()["results"]]
        seen = metrics(client)
    assert [row["label"] for row in rows] == verdict.label.tolist()
    assert [row["signal"] for row in rows] == verdict.fired
    assert [row["score"] for row in rows] == pytest.approx(verdict.score.tolist(), abs=1e-3)
    assert seen["meetsafe_batch_images_count",] < seen["meetsafe_requests_total", "200"]


def test_every_kind_of_file_gets_the_row_that_the_library_gives(model, clean, fresh):
    guard = fit(model, clean[:300], class_names=list("abcdefghij"))
    wide = [png(picture(fresh[0]).resize(size)) for size in [(280, 28), (3000, 300)]]
    moving = [animation([*fresh[:2], *noised(fresh[2:3])], form) for form in ("GIF", "TIFF")]
    heic = (Path(__file__).parents[1] / "fixtures/heic/turned.heic").read_bytes()
    files = [*wide, *moving, heic, moving[0][:-200], animation(fresh[:257])]
    with client_of(guard, token="user", operator_token="boss") as client:
        rows, plain = (scan(client, *files, headers=bearer(who)) for who in ("boss", "user"))
    rows, plain = rows.json()["results"], plain.json()["results"]
    for row, expected in zip(rows, guard.scan(files), strict=True):
        for name in expected.keys() - {"file"}:
            assert row[name] == pytest.approx(expected[name], abs=5e-3), name
        assert row.keys() == expected.keys() <= {"error", *schema.Judged.model_fields}
    assert plain[1]["seen"] == 300 / 3000
    assert (plain[2]["frames"], plain[2]["flagged"], "frame" in plain[2]) == (3, True, False)
    assert ["error" in row for row in rows] == [False] * 5 + [True] * 2


def test_a_bad_image_among_good_ones_gets_an_error_row(client, fresh):
    good, broken = scan(client, png(fresh[0]), png(fresh[1])[:100]).json()["results"]
    assert {"file", "label", "flagged", "p_value", "score"} <= good.keys()
    assert broken.keys() == {"file", "error"}
    assert metrics(client)["meetsafe_images_total", "error"] == 1


def test_bad_requests_get_their_reason(client, fresh):
    good, post = (
        png(fresh[0]),
        lambda body: client.post("/v1/scan", content=body, headers=MULTIPART),
    )
    tiny = [Image.new("L", (2, 2), shade) for shade in (0, 255)]
    growing = [tiny[0], Image.new("1", (1001, 1000))]
    for reply, status, reason in [
        (client.post("/v1/scan"), 415, "multipart"),
        (scan(client, b""), 422, "0.png: the file is empty"),
        (scan(client, b"words"), 422, "not a readable image"),
        (scan(client, good, field="file"), 422, "field 'image'"),
        (scan(client, *[good] * 5), 413, "4 images"),
        (scan(client, bytes(200_000)), 413, "200,000 bytes"),
        (post(iter([HEAD, bytes(200_000)])), 413, "200,000 bytes"),
        (
            scan(client, good, png(Image.new("1", (1001, 1000)))[:99]),
            413,
            "1.png: .*1,000,000 pixels",
        ),
        (scan(client, animation(growing, "TIFF")), 413, "1,000,000 pixels"),
        (scan(client, *[animation(tiny * 70)] * 2), 413, "260 frames"),
        (post(HEAD + good + b"\r\n" + HEAD + good[:50]), 400, "cut off"),
        (post(HEAD + good + b"\r\n" + HEAD + b"x--b--x"), 400, "cut off"),
        (post(b"--b\r\nno colon\r\n\r\n\r\n--b--"), 400, "malformed"),
        (post(b"--b--"), 422, "field 'image'"),
    ]:
        assert reply.status_code == status, reply.text
        assert re.search(reason, reply.json()["detail"])
    assert scan(client, good).status_code == 200
    assert metrics(client)["meetsafe_open_requests",] == 0


def test_a_full_queue_answers_503(guard, fresh, monkeypatch):
    entered, released, rows = threading.Event(), threading.Event(), batcher.batch_rows

    def held(judge, images):
        entered.set()
        released.wait(60)
        return rows(judge, images)

    monkeypatch.setattr(batcher, "batch_rows", held)
    with client_of(guard, limits=Limits(queue=1)) as client, ThreadPoolExecutor(1) as pool:
        first = pool.submit(scan, client, png(fresh[0]))
        assert entered.wait(60)
        refused = scan(client, png(fresh[0]))
        released.set()
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert first.result().status_code == scan(client, png(fresh[0])).status_code == 200


def test_the_service_outlives_a_failure_of_the_model(guard, fresh, monkeypatch):
    with client_of(guard) as client:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(Judge, "verdict", lambda self, pixels: 1 / 0)
            scan(client, png(fresh[0]))
        assert scan(client, png(fresh[0])).status_code == 200


def test_a_token_guards_scans_and_metrics_and_scores_are_hidden(guard, fresh):
    with client_of(guard, token="secret") as client:
        for wrong in ({}, {"authorization": "Bearer secre"}, {"authorization": b"Bearer \xff"}):
            assert scan(client, png(fresh[0]), headers=wrong).status_code == 401
            assert client.get("/metrics", headers=wrong).status_code == 401
        assert client.get("/healthz").json()["status"] == "ok"
        reply = scan(client, png(fresh[0]), headers={"authorization": "Bearer secret"})
    assert reply.json()["results"][0].keys() == {"file", "label", "flagged"}


@pytest.mark.parametrize(
    ("host", "status"), [("[::1]:80", 200), ("127.0.0.1", 200), ("localhost.example", 403)]
)
def test_without_a_token_only_localhost_is_answered(client, fresh, host, status):
    assert scan(client, png(fresh[0]), headers={"host": host}).status_code == status


def test_another_address_needs_a_token(command, guard_file, monkeypatch):
    monkeypatch.setenv("MEETSAFE_TOKEN", " ")
    result = command("serve", guard_file, "--host", "0.0.0.0")
    assert (result.exit_code, "MEETSAFE_TOKEN" in result.stderr) == (2, True)


def test_drift_shows_in_health_and_metrics(client, fresh):
    assert client.get("/healthz").json()["drift"] is None
    for images in noised(fresh[:16]).split(4):
        scan(client, *map(png, images))
    name = re.search(r"signal '(.*?)'", client.get("/healthz").json()["drift"])[1]
    assert metrics(client)["meetsafe_drift", name] == 1


def test_sigterm_lets_a_request_in_flight_finish(guard_file, model_name, fresh):
    body = HEAD + png(fresh[0]) + b"\r\n--b--"
    head = f"POST /v1/scan HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    head += f"Expect: 100-continue\r\nContent-Type: {MULTIPART['content-type']}\r\n\r\n"
    with serving(guard_file, model_name) as (process, address):
        with socket.create_connection(("127.0.0.1", httpx.URL(address).port), 60) as connection:
            connection.sendall(head.encode())
            assert b"100 Continue" in connection.recv(99)
            process.send_signal(signal.SIGTERM)
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.5)
            connection.sendall(body)
            assert b'"flagged"' in connection.makefile("rb").read()
        assert process.wait(60) == 0


def test_schemathesis_finds_nothing(url, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    words = ["run", f"{url}/openapi.json", "--checks", f"{checks},response_schema_conformance"]
    words += ["--max-examples=50", "--seed=0"]
    code = "from schemathesis.cli import schemathesis; schemathesis()"
    done = subprocess.run([sys.executable, "-c", code, *words], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()

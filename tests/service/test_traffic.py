import re
from collections import Counter

import pytest
import torch
from service_helpers import animation, bearer, client_of, metrics, noised, png, scan

from meetsafe.service import trials
from meetsafe.service.app import create_app
from meetsafe.service.history import History, Tally
from meetsafe.service.limits import Limits

DAY = 86_400


def report(client, **options):
    return client.get("/v1/traffic", **options).json()


def test_the_report_agrees_with_the_library(guard, fresh):
    images = torch.cat([fresh[:40], noised(fresh[:3])])
    verdict = guard(images)
    with client_of(guard, scores=True) as client:
        scan(client, *map(png, images), b"broken")
        reports = [report(client, params={"period": each}) for each in ("hour", "day", "week")]
        assert client.get("/v1/traffic?period=year").status_code == 422
    flags = Counter(verdict.label[verdict.flagged].tolist())
    for found, seconds in zip(reports, (3600, DAY, 7 * DAY), strict=True):
        assert found["total"] == {
            "images": 43,
            "covered": 43,
            "flagged": flags.total(),
            "errors": 1,
        }
        assert sum(step["flagged"] for step in found["timeline"]) == flags.total()
        assert len(found["timeline"]) * found["step_seconds"] == seconds
        signals, classes = (found["breakdown"][key] for key in ("signals", "classes"))
        assert {s["signal"]: s["flagged"] for s in signals} == Counter(filter(None, verdict.fired))
        assert {c["label"]: c["images"] for c in classes} == Counter(verdict.label.tolist())
        assert [c["flagged"] for c in classes[: len(flags)]] == sorted(flags.values(), reverse=True)


def test_history_forgets_old_steps_and_does_not_grow():
    history = History()
    for now in range(0, 9 * DAY, 600):
        history.add(Tally(errors=1), now)
    counts = [Tally.sum(history.steps(p, now).values()).errors for p in ("hour", "day", "week")]
    assert counts == [6, 144, 1008]
    assert sum(map(len, history._steps.values())) == 60 + 48 + 56
    assert Tally.sum(history.steps("day", now + DAY).values()) == Tally()


def test_withheld_differs_from_none_and_only_an_operator_sees_scores(hardened, fresh):
    user, operator = {"headers": bearer("user")}, {"headers": bearer("operator")}
    with client_of(hardened, token="user", operator_token="operator") as client:
        calm = client.get("/healthz").json()
        assert client.get("/healthz", **user).json()["drift"] is None
        rows = scan(client, *map(png, noised(fresh[:16])), **user).json()["results"]
        assert client.get("/healthz").json() == calm == {"status": "ok", "drift": "withheld"}
        assert "16 of the last 16" in client.get("/healthz", **user).json()["drift"]
        assert "token is missing" in report(client)["detail"]
        assert "token is wrong" in report(client, headers=bearer("use"))["detail"]
        assert report(client, **user)["breakdown"] == "withheld"
        assert report(client, **operator)["breakdown"]["signals"]
        (tried,) = scan(client, png(fresh[0]), route="/v1/try", **user).json()["results"]
        (full,) = scan(client, png(fresh[0]), **operator).json()["results"]
    assert rows[0].keys() == tried.keys() == {"file", "label", "flagged"}
    assert full.keys() == next(hardened.scan(fresh[:1])).keys()


def test_without_a_token_only_localhost_sees_the_traffic(guard):
    elsewhere = {"headers": {"host": "localhost.example"}}
    with client_of(guard) as client:
        assert client.get("/v1/traffic", **elsewhere).status_code == 403
        assert client.get("/healthz", **elsewhere).json()["drift"] == "withheld"


@pytest.mark.parametrize("token", [None, "same"])
def test_an_operator_token_needs_another_for_clients(guard, token):
    with pytest.raises(ValueError, match="a different token"):
        create_app(guard, token=token, operator_token="same")


def test_trials_are_counted_apart_and_raise_no_drift(guard, fresh):
    with client_of(guard) as client:
        scan(client, *map(png, noised(fresh[:16])), route="/v1/try")
        found, seen = report(client), metrics(client)
    assert (found["drift"], found["last_image"], found["total"]["images"]) == (None, None, 0)
    assert found["trials"]["flagged"] == seen["meetsafe_trial_images_total", "flagged"] == 16
    assert seen["meetsafe_images_total", "flagged"] == seen["meetsafe_covered_images_total",] == 0


def test_animations_are_counted_apart_and_raise_no_drift(guard, fresh):
    with client_of(guard) as client:
        scan(client, *[animation(noised(fresh[:2]))] * 12, png(fresh[0]))
        found, seen = report(client), metrics(client)
    assert (found["drift"], found["total"]["images"]) == (None, 1)
    assert found["animations"]["flagged"] == seen["meetsafe_animations_total", "flagged"] == 12
    assert seen["meetsafe_covered_images_total",] == 1


def test_a_client_cannot_hide_many_queries_as_trials(guard, fresh, monkeypatch):
    def tried(count, at, token="user"):
        monkeypatch.setattr(trials, "monotonic", lambda: at)
        reply = scan(client, *[png(fresh[0])] * count, route="/v1/try", headers=bearer(token))
        return reply.status_code, reply.headers.get("retry-after")

    with client_of(guard, token="user", operator_token="boss", limits=Limits(trials=3)) as client:
        assert tried(3, at=0, token="wrong") == (401, None)
        assert tried(4, at=0) == (429, None)
        assert tried(1, at=0) == tried(2, at=100) == (200, None)
        assert [tried(1, at=600), tried(2, at=600)] == [(429, "3000"), (429, "3100")]
        assert tried(4, at=600, token="boss") == tried(1, at=3600) == (200, None)
        assert scan(client, png(fresh[0]), headers=bearer("user")).status_code == 200


def test_drift_is_marked_on_the_timeline_and_ends(guard, fresh, caplog):
    with client_of(guard) as client:
        scan(client, *map(png, noised(fresh[:12])))
        during = report(client)
        scan(client, *map(png, fresh[:100][~guard(fresh[:100]).flagged][:64]))
        scan(client, *map(png, fresh[100:164]))
        after = report(client)
        assert client.get("/healthz").json()["drift"] is None
    assert (during["drift"]["flagged"], during["drift"]["window"]) == (12, 12)
    assert after["drift"] is None
    assert after["drift_ended"] > during["drift"]["began"]
    assert any(step["drift"] for step in after["timeline"])
    assert [text.split(":")[0] for text in caplog.messages] == ["drift", "the drift has ended"]


def test_the_docs_list_every_route_and_load_nothing_from_elsewhere(guard):
    with client_of(guard, token="secret") as client:
        text = client.get("/docs").text
        assert all(f" {path}</h2>" in text for path in client.get("/openapi.json").json()["paths"])
        for link in set(re.findall(r'(?:href|src)="([^"#]+)"', text)) - {"data:,"}:
            assert "//" not in link
            assert client.get(link).status_code == 200
        assert "<b>" not in client.get("/docs", headers={"host": "<b>"}).text
        assert client.get("/page/docs.html").status_code == 404

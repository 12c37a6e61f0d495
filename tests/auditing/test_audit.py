import io
import json
import shutil
from dataclasses import replace

import pytest
import torch
from helpers import Wrapped, fit, linear_net, picture, smooth_images, write_folder
from PIL import Image
from playwright.sync_api import sync_playwright

import meetsafe
from meetsafe import MeetSafeWarning
from meetsafe.attacks.base import Attack
from meetsafe.attacks.field.augmented import Augmented
from meetsafe.attacks.field.universal import Universal
from meetsafe.attacks.pgd import Pgd
from meetsafe.auditing import trials
from meetsafe.auditing.report.figures import roc_axes
from meetsafe.auditing.trials import Effort
from meetsafe.models import assets
from meetsafe.models.classifier import core
from meetsafe.models.model import Model

HOSTILE = "<img src=x onerror=document.title='owned'>"
BRIEF = {"norm": "linf", "eps": "24/255", "effort": "brief", "count": 16}

pytestmark = pytest.mark.filterwarnings("ignore:gradients may be masked")


@pytest.fixture(scope="module", autouse=True)
def brief_effort():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(trials.EFFORTS, "brief", Effort(16, 0.1))
        yield


@pytest.fixture(scope="module")
def unseen(fashion):
    return [part[-200:] for part in fashion]


@pytest.fixture(scope="module")
def report(clean, unseen, tmp_path_factory):
    names = [f"{label}/{row}{HOSTILE}.png" for row, label in enumerate(unseen[1].tolist())]
    write_folder(folder := tmp_path_factory.mktemp("unseen"), unseen[0], names)
    guard = fit(Model(assets.model(), class_names=[HOSTILE] * 10), clean)
    return meetsafe.audit(guard, folder, norm="linf", eps="24/255", effort="quick", count=32)


def test_clean_figures_match_the_guard(report, guard, unseen):
    verdict, clean = guard(unseen[0]), report.to_dict()["clean"]
    assert clean["accuracy"]["count"] == (verdict.label == unseen[1]).sum()
    assert (clean["false_alarms"]["count"], clean["false_alarms"]["total"]) == (
        verdict.flagged.sum(),
        200,
    )


def test_counts_add_up_and_the_headline_is_the_worst_case(report):
    summary = json.loads(report.to_json())
    for row in summary["attacks"]:
        assert row["caught"]["total"] == row["success"]["count"]
        assert row["evasion"]["count"] == row["success"]["count"] - row["caught"]["count"]
        limit = summary["evasion"][row["attacker"]]
        assert row["evasion"]["count"] <= limit["count"]
    counts = [point["worst_case"]["count"] for point in summary["curve"]]
    assert counts == sorted(counts)
    assert counts[0] < counts[-1] == report.evasion * 32


def rows_of(summary, key="attacks"):
    return {row["name"]: row for row in summary[key]}


def test_a_guard_that_catches_pgd_but_not_augmented_attacks_does_not_hold(report):
    summary = report.to_dict()
    rows = rows_of(summary)
    assert rows["pgd"]["caught"]["value"] > 0.9
    assert rows["augmented"]["evasion"]["value"] > 0.25
    assert "does not know it, the guard does not hold" in summary["verdict"][0]
    assert not summary["masked_gradients"]


def test_on_textbook_attacks_alone_the_verdict_separates_the_two_attackers(report):
    textbook = [
        outcome
        for outcome in report._findings.outcomes
        if not (outcome.trial.channel or isinstance(outcome.trial.attack, Augmented | Universal))
    ]
    attacked = replace(report._findings.attacked, outcomes=textbook)
    summary = replace(report._findings, attacked=attacked).summary()
    assert summary["evasion"]["unaware"]["value"] < 0.5 < 0.8 < report.evasion
    # 32 images leave the first grade open, but not the second.
    assert "does not know it, the result is inconclusive" in summary["verdict"][0]
    assert "knows it, the guard does not hold" in summary["verdict"][2]


def test_attacks_beyond_the_budget_are_kept_apart(guard, unseen):
    summary = meetsafe.audit(guard, *unseen, **BRIEF | {"eps": "1/255"}).to_dict()
    rows, evasion = rows_of(summary, "attacks_beyond_budget"), summary["evasion"]
    assert list(rows) == ["patch", "universal-patch", "sparse", "spatial", "corruption"]
    assert not rows.keys() & rows_of(summary)
    assert rows["sparse"]["budget"] == "13 pixels"
    counts = [row["evasion"]["count"] for row in rows.values()]
    assert evasion["without_guard"]["value"] < max(counts) / evasion["beyond_budget"]["total"]
    assert max(counts) <= evasion["beyond_budget"]["count"] <= sum(counts)
    assert [point["eps"] for point in summary["curve"]] == [1 / 255]
    assert "beyond that budget" in summary["verdict"][3]
    assert evasion["beyond_budget"]["value"] > 0.25
    assert summary["decision"]["beyond_budget"]["grade"] != "holds"


def test_a_channel_row_judges_the_file_and_a_universal_change_spans_all_batches(
    model, clean, unseen, monkeypatch
):
    found, attempt, learn, pools = [], Attack.attempt, Universal.learn, []

    def recorded(attack, task):
        found.append((attack, task, result := attempt(attack, task)))
        return result

    def counted(attack, pool, batches):
        pools.append(len(pool))
        return learn(attack, pool, batches)

    monkeypatch.setattr(Attack, "attempt", recorded)
    monkeypatch.setattr(Universal, "learn", counted)
    guard = fit(model, clean[:200], batch_size=9)
    rows = rows_of(meetsafe.audit(guard, *unseen, **BRIEF).to_dict())
    assert pools == [rows["universal"]["evasion"]["total"]] == [16]
    batches = [(task.goal.labels, result.images) for a, task, result in found if a == Pgd(2)][:2]
    labels, images = map(torch.cat, zip(*batches, strict=True))
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files, strict=True):
        picture(image).save(file, "jpeg", quality=75)
    verdict, row = guard([Image.open(file) for file in files]), rows["pgd (jpeg:75)"]
    assert row["evasion"]["count"] == ((verdict.label != labels) & ~verdict.flagged).sum()
    assert row["evasion"] != rows["pgd"]["evasion"]
    assert row["median_distance"] == pytest.approx(24 / 255)


def test_an_attack_is_transferred_only_from_a_given_model(report, guard, model, unseen, tmp_path):
    def transferred(source):
        summary = meetsafe.audit(
            guard, *unseen, **BRIEF, transfer_from=source, work_dir=tmp_path
        ).to_dict()
        assert summary["transfer_tried"]
        assert "transfer_from" not in " ".join(summary["verdict"])
        return rows_of(summary)["transfer"]["success"]["count"]

    assert not report.to_dict()["transfer_tried"]
    assert "No attack was transferred" in repr(report)
    # The second audit resumes from the first one's parts, but must not reuse its transfer.
    assert transferred(model) > transferred(linear_net((1, 28, 28), 10)) + 2


@pytest.mark.parametrize(
    ("shape", "beyond"), [((3, 5, 5), {"patch", "colour"}), ((2, 3, 6), set())]
)
def test_only_attacks_that_suit_the_images_are_run(shape, beyond):
    net, images = linear_net(shape, 3), smooth_images(120, shape[0], shape[1:])
    labels = net(images[100:]).argmax(1)
    guard = fit(net, images[:100], detector="squeezing")
    report = meetsafe.audit(guard, images[100:], labels, **BRIEF | {"count": 4})
    summary = report.to_dict()
    assert rows_of(summary, "attacks_beyond_budget").keys() & {"patch", "colour"} == beyond
    assert ("pgd (jpeg:75)" in rows_of(summary)) == (shape[0] == 3)
    assert "Attacks beyond the budget" in report.to_html()


def test_images_that_the_guard_has_seen_are_refused(guard, fashion):
    images, labels = (torch.cat([part[:3], part[-50:]]) for part in fashion)
    with pytest.raises(
        ValueError, match=r"fitted on 3 of these images \(image 0, image 1, image 2"
    ):
        meetsafe.audit(guard, images, labels, **BRIEF)


@pytest.mark.parametrize(
    ("spoil", "failing"),
    [
        (
            lambda z: z.detach() + 0 * z,
            {"Gradients are not zero", "Square does not beat gradients on the model"},
        ),
        (lambda z: 1e4 * z, {"Gradients are not zero"}),
        (lambda z: 2 * z.detach() - z, {"More budget does better on the model"}),
    ],
)
def test_masked_gradients_are_noticed(model, clean, unseen, spoil, failing):
    guard = fit(Wrapped(model, spoil), clean[:200])
    with pytest.warns(MeetSafeWarning, match="robustness may be overstated"):
        summary = meetsafe.audit(guard, *unseen, **BRIEF | {"eps": "40/255"}).to_dict()
    assert failing <= {check["name"] for check in summary["checks"] if check["passed"] is False}
    assert "guard holds" not in " ".join(summary["verdict"])


def test_an_interrupted_audit_resumes_without_repeating_work(guard, unseen, tmp_path, monkeypatch):
    attempts, attempt, stop_at = [], Attack.attempt, None

    def counted(attack, task):
        if len(attempts) == stop_at:
            raise KeyboardInterrupt
        attempts.append(attack)
        return attempt(attack, task)

    def audit(**options):
        attempts.clear()
        report = meetsafe.audit(guard, *unseen, work_dir=tmp_path / "work", **BRIEF | options)
        report.save(tmp_path / "report.json")
        return report.to_dict()

    monkeypatch.setattr(Attack, "attempt", counted)
    expected, total, stop_at = audit(), len(attempts), 6
    with pytest.raises(KeyboardInterrupt):
        audit()
    stop_at = 1
    with pytest.raises(KeyboardInterrupt):
        audit(seed=1)
    assert attempts == [trials.Fgsm()]
    stop_at = None
    assert audit() == expected
    assert len(attempts) == total - 6
    assert len(list((tmp_path / "work").iterdir())) == 1


def test_without_labels_accuracy_is_null(guard, unseen):
    with pytest.warns(MeetSafeWarning, match="predictions stand in"):
        summary = meetsafe.audit(guard, unseen[0], **BRIEF | {"norm": "l2", "eps": 1}).to_dict()
    assert summary["clean"]["accuracy"]["value"] is None
    assert "no labels" in summary["verdict"][-1]


@pytest.mark.parametrize(
    "wrong",
    [
        {"effort": "max"},
        {"count": 0},
        {"eps": None},
        {"eps": 8},
        {"effort": 0},
        {"time": "10"},
        {"max_evasion": 20},
    ],
)
def test_bad_settings_are_refused(guard, unseen, wrong):
    with pytest.raises(ValueError, match=r"effort|count|eps|8/255|time|max_evasion"):
        meetsafe.audit(guard, *unseen, **BRIEF | wrong)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (390, "dark")])
def test_the_page_in_chromium(report, tmp_path, width, scheme):
    report.save(path := tmp_path / "report.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, events = browser.new_page(viewport={"width": width, "height": 800}), []
        page.emulate_media(color_scheme=scheme)
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto(path.as_uri())
        assert events == [path.as_uri()]
        said = page.locator("#advice, #decision p, #notes li").all_inner_texts()
        assert said == repr(report).splitlines()
        assert page.locator("#advice").bounding_box()["y"] < 300
        assert "unseen0: 32 of 200 attacked" in page.locator("#about").inner_text()
        paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert paper == {"light": "rgb(255, 255, 255)", "dark": "rgb(20, 20, 20)"}[scheme]
        assert all(page.locator(".attacks th[scope=row] small").all_inner_texts())
        untested = [check["passed"] is None for check in report.to_dict()["checks"]]
        assert page.locator("#checks").inner_text().count("Not tested") == sum(untested) > 0
        assert HOSTILE in page.locator("#classes").inner_text()
        assert page.locator("#attacks th[scope=row]").count() == len(report.to_dict()["attacks"])
        assert "13 pixels" in page.locator("#beyond th[scope=row] small").nth(2).inner_text()
        assert page.locator(".gallery article").count() >= 5
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator(".gallery article").first.inner_text().count(HOSTILE) == 3
        page.set_content(f"<p>A notebook</p>{report._repr_html_()}")
        assert page.frame_locator("iframe").locator("#advice").inner_text() == said[0]


def test_an_exact_audit_tunes_nothing_and_its_report_is_a_snapshot(
    model, clean, unseen, monkeypatch
):
    monkeypatch.delattr(core, "fastest_copy")
    guard = fit(model, clean[:200], sentinel=assets.SENTINEL, exact=True)
    report = meetsafe.audit(guard, *unseen, **BRIEF | {"count": 2}, exact=True)
    assert report.to_dict()["sentinel_alone"]["evasion"]["total"] == 2
    before = report.to_html()
    guard.recalibrate(clean[200:400], "30%")
    assert report.to_html() == before


def test_the_roc_marks_what_the_table_says(report):
    summary, axes = report.to_dict(), roc_axes(report._findings)
    names = axes.get_legend_handles_labels()[1]
    assert "adaptive" in names
    for name, dot in zip(names, axes.collections, strict=True):
        expected = summary["clean"]["false_alarms"], rows_of(summary)[name]["caught"]
        assert dot.get_offsets()[0].tolist() == pytest.approx([each["value"] for each in expected])


def test_the_classes_add_up(report, guard, unseen):
    summary, flagged = report.to_dict(), guard(unseen[0]).flagged
    for row in summary["by_class"]:
        own = flagged[unseen[1] == row["index"]]
        assert (row["false_alarms"]["count"], row["false_alarms"]["total"]) == (own.sum(), len(own))
    evaded = summary["evasion"]["worst_case"]["count"]
    assert sum(row["evasion"]["count"] for row in summary["by_class"]) == evaded
    assert sum(pair["count"] for pair in summary["confusions"]) == evaded


def test_a_saved_report_opens_as_it_was(report, tmp_path):
    report.save(tmp_path / "report.json")
    assert meetsafe.Report.load(tmp_path / "report.json").to_dict() == report.to_dict()

import csv
import io
import json
import subprocess
import sys

import pytest
import torch
from helpers import ONE_THREAD, TORCHRUN, Wrapped, archive, fit
from scipy.stats import binomtest

import meetsafe
from meetsafe.attacks.budget import Budget
from meetsafe.auditing.runs import Run
from meetsafe.auditing.trials import EFFORTS, Effort
from meetsafe.comparing import informed, passes
from meetsafe.comparing.cells import Method
from meetsafe.comparing.compare import data_from
from meetsafe.comparing.contest import Contest
from meetsafe.comparing.entrants import entrants_from
from meetsafe.comparing.ranking import caught_shares, mean_of, ranks
from meetsafe.data.sources import single_source
from meetsafe.extend import DETECTORS, Attack, Detector, Signal, TailMaximum
from meetsafe.models import assets
from meetsafe.models.classifier import Classifier, plain_mode, wrap
from meetsafe.support.storage import SIGNATURES, check_replaceable
from meetsafe.team import ALONE

FITTED, TESTED = slice(200), slice(200, 260)
ODD_NAME = "=<b>$\\odd$</b>"


class Blind(Signal):
    """It never flags. It has no `kind`, so it could not be saved in a guard file."""

    names = ("blind",)

    def forward(self, images, trace, classifier):
        return 0 * trace.logits[:, :1]


class Broken(Blind):
    def fit(self, fitting):
        raise KeyError("no such thing")


class BrokenInSearches(Blind):
    def forward(self, images, trace, classifier):
        if images.requires_grad:
            raise RuntimeError("no gradients here")
        return trace.logits.softmax(1).amax(1, keepdim=True).neg() - images.mean((1, 2, 3))[:, None]


@pytest.fixture(scope="module", autouse=True)
def plugins_and_little_effort():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(EFFORTS, "default", Effort(6, 0.04))
        signals = {ODD_NAME: Blind, "broken": Broken, "no-gradients": BrokenInSearches}
        for name, signal in signals.items():
            patch.setitem(DETECTORS, name, lambda kind=signal: Detector([kind()], TailMaximum()))
        yield


@pytest.fixture(scope="module")
def compare(fashion):
    def run(*detectors, **options):
        given = assets.model(), fashion[0][FITTED], fashion[0][TESTED], fashion[1][TESTED]
        return meetsafe.compare(*given, **{"detectors": detectors, "eps": "16/255"} | options)

    return run


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("work")


@pytest.fixture(scope="module")
def table(compare, work):
    with pytest.warns(meetsafe.MeetSafeWarning, match="broken failed: KeyError"):
        return compare(ODD_NAME, "broken", "default", work_dir=work)


def contest_of(fashion, *detectors):
    classifier, source = wrap(assets.model(), fashion[0][FITTED])
    test = single_source(fashion[0][TESTED], 1)
    data = data_from(classifier, source, test, fashion[1][TESTED], 1)
    return Contest(Run(None, {}, 0, ALONE), classifier, data, entrants_from(detectors), 0.1)


def test_a_plugin_is_ranked_and_a_failure_loses_nothing_else(table, fashion):
    found = table.to_dict()
    best, blind = found["ranking"]
    assert (best["name"], blind["name"]) == ("default", ODD_NAME)
    assert table.failures == {"broken": "KeyError: 'no such thing'"}
    # A detector that never flags is the bare model.
    assert blind["caught"]["value"] == blind["false_alarms"]["value"] == 0
    assert blind["evaded"]["informed"] == found["fooled_without_guard"]
    assert best["evaded"]["unaware"]["count"] <= best["evaded"]["informed"]["count"]
    guard = fit(assets.model(), fashion[0][FITTED], 0.05)
    assert best["false_alarms"]["count"] == guard(fashion[0][TESTED]).flagged.sum()


def test_a_rerun_fits_and_attacks_nothing(table, compare, work, monkeypatch):
    monkeypatch.setattr(Attack, "attempt", None)
    monkeypatch.setattr(Contest, "judge", None)
    again = compare("default", ODD_NAME, work_dir=work)
    assert again.to_dict() == table.to_dict() | {"failures": {}}


def test_stored_results_are_not_reused_for_another_alarm_rate(table, compare, work):
    wider = compare("default", work_dir=work, alarm_rate=0.4).rows()[0]
    assert wider["false_alarms"] > 0.2 > table.rows()[0]["false_alarms"]


def test_a_detector_that_cannot_be_searched_keeps_what_it_caught(table, compare, work):
    with pytest.warns(meetsafe.MeetSafeWarning, match="no gradients here"):
        (row,) = compare("no-gradients", work_dir=work, alarm_rate=0.9).rows()
    assert row["caught"] > 0.5
    assert (row["evaded_informed"], row["error"]) == (None, "RuntimeError: no gradients here")


@pytest.mark.filterwarnings("ignore::meetsafe.MeetSafeWarning")
def test_a_model_without_gradients_gets_the_attacks_that_need_none(model, fashion):
    given = Wrapped(model, torch.Tensor.detach), fashion[0][FITTED], fashion[0][TESTED]
    table = meetsafe.compare(*given, detectors=["squeezing"], eps="64/255")
    found = table.to_dict()
    assert [attack["name"] for attack in found["attacks"]] == ["square", "spatial", "corruption"]
    assert found["ranking"][0]["evaded"]["informed"]["count"] > 0
    assert "gives no gradients" in repr(table)


def test_names_stay_text_in_every_output(table):
    assert "<b>$" not in table.to_html()
    assert "&lt;b&gt;$" in table.to_html()
    assert "<style>" not in table._repr_html_()
    rows = list(csv.DictReader(io.StringIO(table.to_csv())))
    assert [row["detector"] for row in rows] == ["default", f"'{ODD_NAME}", "broken"]
    assert table.to_pandas().loc["default", "caught"] == float(rows[0]["caught"])
    assert "broken failed" in repr(table)
    secret = entrants_from([("bayes", {"key": "hush", "passes": 2})])[0]
    assert secret.name == "bayes:key:passes=2"
    assert "hush" not in json.dumps(secret.settings())


@pytest.mark.parametrize("form", ["HTML", "JSON", "CSV"])
def test_only_an_earlier_comparison_is_replaced(table, tmp_path, form):
    path = tmp_path / f"out.{form.lower()}"
    table.save(path)
    table.save(path)
    for other in SIGNATURES.keys() - {f"{form} comparison"}:
        with pytest.raises(ValueError, match="will not be replaced"):
            check_replaceable(path, other)
    path.write_text("detector,mine")
    with pytest.raises(ValueError, match="will not be replaced"):
        table.save(path)


def test_with_harmless_classes_only_their_images_can_raise_a_false_alarm(compare, fashion):
    found = compare(ODD_NAME, harmless=[0, 1, 2, 3, 4], count=2).to_dict()
    predicted = assets.model()(fashion[0][TESTED]).argmax(1)
    assert found["ranking"][0]["false_alarms"]["total"] == (predicted < 5).sum()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"detectors": ["meetsave"]}, "unknown detector 'meetsave'"),
        ({"detectors": []}, "detectors is empty"),
        ({"detectors": ["lrd", "lrd"]}, "'lrd' twice"),
        ({"detectors": [("lrd", {"bags": 0})]}, "bags must be"),
        ({"detectors": [3]}, "must be a name"),
        ({"count": 0}, "count must be"),
        ({"eps": "0.1/255"}, "grey level"),
        ({"alarm_rate": "0.1%"}, "needs at least"),
    ],
)
def test_wrong_options_are_refused_before_any_attack(compare, monkeypatch, options, message):
    monkeypatch.setattr(Attack, "attempt", None)
    with pytest.raises(ValueError, match=message):
        compare("lrd", **options)


@pytest.mark.filterwarnings("ignore::meetsafe.MeetSafeWarning")
def test_fitting_images_are_never_tested(model, clean):
    with pytest.raises(ValueError, match="no test image is left"):
        meetsafe.compare(model, clean[:80], clean[:20], eps="8/255")


def test_the_command(command, model_name, fashion, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    archive("a.npz", fashion, FITTED)
    archive("b.npz", fashion, TESTED)
    words = "compare", model_name, "a.npz", "b.npz", "--eps=16/255", "--count=2", "-o", "c.json"
    failed = command(*words, "--detectors=squeezing:bits=3,broken")
    assert failed.exit_code == 2
    assert "squeezing:bits=3 catches" in failed.stdout
    assert list(tmp_path.glob(".meetsafe-compare/*"))
    done = command(*words, "--detectors=squeezing:bits=3", "--format=json")
    assert done.exit_code == 0
    assert json.loads(done.stdout) == json.loads((tmp_path / "c.json").read_text())
    assert not (tmp_path / ".meetsafe-compare").exists()


def test_two_ranks_give_the_results_of_one(command, model_name, fashion, tmp_path):
    archive(clean := tmp_path / "a.npz", fashion, FITTED)
    archive(test := tmp_path / "b.npz", fashion, TESTED)
    words = ["compare", model_name, clean, test, "--detectors=whitening,mahalanobis,default"]
    words += ["--eps=32/255", "--effort=quick", "--count=2", "-o"]
    launch = [sys.executable, *TORCHRUN, "-m", "meetsafe"]
    subprocess.run([*launch, *words, tmp_path / "two.json"], env=ONE_THREAD, check=True)
    assert command(*words, tmp_path / "one.json").exit_code == 0
    one, two = (json.loads((tmp_path / f"{n}.json").read_text())["ranking"] for n in ("one", "two"))
    keys = "name", "rank", "caught", "false_alarms", "evaded"
    assert [[row[key] for key in keys] for row in one] == [[row[k] for k in keys] for row in two]
    assert not (tmp_path / ".meetsafe-compare").exists()


@pytest.mark.parametrize(("limit", "share"), [(2**30, 0.7), (2**21, 0.9)])
@plain_mode()
def test_shared_passes_give_the_guards_of_fit(fashion, monkeypatch, limit, share):
    names, run, sizes = ["lid", "kde-bu", "meetsafe"], Classifier.forward, []
    monkeypatch.setattr(passes, "MAX_BYTES", limit)
    monkeypatch.setattr(Classifier, "forward", lambda c, x: sizes.append(len(x)) or run(c, x))
    contest = contest_of(fashion, *names)
    with contest.classifier.memory.sharing():
        shared = [contest.judge(name).scorer.calibration.scores for name in names]
    assert sum(each.nbytes for each in contest.classifier.memory._tensors.values()) <= limit
    together = sum(sizes)
    for name, scores in zip(names, shared, strict=True):
        guard = fit(assets.model(), fashion[0][FITTED], detector=name)
        assert torch.equal(guard._judge.scorer.calibration.scores, scores)
    assert together < share * (sum(sizes) - together)


@plain_mode()
def test_a_hook_sees_every_pass(fashion):
    classifier, calls = contest_of(fashion, "lrd").classifier, []
    with classifier.memory.sharing():
        classifier(batch := fashion[0][:4] / 255)
        classifier.module.register_forward_hook(lambda *given: calls.append(1))
        classifier(batch)
    assert calls == [1]


@plain_mode()
def test_an_evasion_of_one_detector_is_tried_on_the_others(fashion, monkeypatch):
    """Only the first detector's search is allowed to run, and both are the same blind rule."""
    monkeypatch.setitem(DETECTORS, "twin", DETECTORS[ODD_NAME])
    contest, search = contest_of(fashion, ODD_NAME, "twin"), informed.InformedAttacker._search
    rows = (contest.predicted() == contest.data.labels).nonzero()[:4, 0]
    budget = Budget("linf", 64 / 255)
    attacked = {"none": {"images": contest.clean(rows), "fooled": torch.ones(4, dtype=torch.bool)}}
    attacker = informed.InformedAttacker(contest, rows, attacked, contest.verdicts(attacked, rows))
    assert not attacker.evaded["twin"].any()
    monkeypatch.setattr(attacker, "_search", lambda m, n: search(attacker, m, n) * (n != "twin"))
    assert attacker.run(budget, Effort(4, 0.3))["twin"].all()


@plain_mode()
def test_images_that_no_quick_attack_fooled_are_still_searched(fashion):
    contest = contest_of(fashion, ODD_NAME)
    rows = (contest.predicted() == contest.data.labels).nonzero()[:4, 0]
    feeble = Method(meetsafe.extend.ATTACKS.make("fgsm"), Budget("linf", 1e-6, False))
    attacked = contest.attacked({"feeble": feeble}, rows)
    attacker = informed.InformedAttacker(contest, rows, attacked, contest.verdicts(attacked, rows))
    assert not attacker.fooled.any()
    assert attacker.run(Budget("linf", 64 / 255), Effort(4, 0.3))[ODD_NAME].all()


def test_shares_and_intervals_by_hand():
    flagged = [{"flagged": torch.tensor(row).bool()} for row in ([1, 1, 1], [0, 1, 1])]
    fooled = [torch.tensor(row).bool() for row in ([1, 0, 0], [1, 1, 0])]
    assert caught_shares(flagged, fooled).tolist() == [0.5, 1]
    mean, exact = mean_of((torch.arange(20) < 7).double()), binomtest(7, 20).proportion_ci()
    assert (mean["low"], mean["high"]) == pytest.approx(exact)


def test_ranks_separate_only_what_the_sample_does():
    def catching(count):
        return (torch.arange(40) < count).double()

    found = ranks({"poor": catching(5), "a": catching(30), "twin": catching(30), "b": catching(32)})
    assert list(found) == ["b", "a", "twin", "poor"]
    assert [tuple(rank.values()) for rank in found.values()] == [
        (1, 1, 3),
        (2, 1, 3),
        (2, 1, 3),
        (4, 4, 4),
    ]
    # Two images never prove a difference, however alike their gaps are.
    assert ranks({"all": torch.ones(2), "none": torch.zeros(2)})["none"]["low"] == 1

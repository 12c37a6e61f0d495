import numpy as np
import onnxruntime
import pytest
import torch
from helpers import Wrapped, fit

import meetsafe
from meetsafe.models import assets


def outputs(path, images):
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, {"images": images.numpy()}), strict=True))


@pytest.mark.parametrize("name", ["meetsafe", "with a sentinel"])
def test_the_graph_judges_as_the_library_does(guards, hardened, fresh, tmp_path, name):
    guard = hardened if "sentinel" in name else guards[name]
    meetsafe.export(guard, path := tmp_path / "guard.onnx")
    found, verdict = outputs(path, fresh[:1000]), guard(fresh[:1000])
    assert list(found) == ["label", "flagged", "p_value", "score"]
    assert np.array_equal(found["label"], verdict.label)
    assert np.allclose(found["score"], verdict.score, rtol=5e-3, atol=5e-3)
    assert np.allclose(found["p_value"], verdict.p_value, atol=5e-3)
    clear = (verdict.score - guard.threshold).abs() > 5e-3
    assert np.array_equal(found["flagged"][clear], verdict.flagged[clear])
    assert str(assets.ASSETS.parent).encode() not in path.read_bytes()


def test_the_graph_flags_only_harmless_labels_as_the_library_does(model, clean, fresh, tmp_path):
    guard = fit(model, clean[:400], sentinel=assets.SENTINEL, harmless=[0, 6])
    meetsafe.export(guard, path := tmp_path / "guard.onnx")
    found, verdict = outputs(path, fresh[:500]), guard(fresh[:500])
    assert np.allclose(found["score"], verdict.score, rtol=5e-3, atol=5e-3)
    assert set(found["label"][found["flagged"]]) == {0, 6}


def test_the_command_and_images_that_cannot_be_checked(
    command, guard_file, model_name, correct, tmp_path
):
    path = tmp_path / "guard.onnx"
    result = command("export", guard_file, "--model", model_name, "-o", path)
    assert result.stdout == f"Wrote {path}, which takes images shaped (N, 1, 28, 28).\n"
    images = correct[0][:4].clone()
    images[0, 0, 3, 3], images[1, 0, 3, 3], images[2] = torch.nan, torch.inf, 255 * images[2]
    found = outputs(path, images)
    assert found["flagged"][:3].all()
    assert np.isnan(found["p_value"]).tolist() == [True, True, True, False]


def test_what_cannot_be_exported_is_refused_by_name(guards, model, clean, tmp_path):
    smoothed = fit(model, clean[:40], sentinel=assets.SENTINEL, smoothing=0.1)
    for guard, message in [
        (guards["bayes"], "'bayes' .*random"),
        (smoothed, "'default' .*smoothed"),
    ]:
        with pytest.raises(ValueError, match=message):
            meetsafe.export(guard, tmp_path / "guard.onnx")
    assert not any(tmp_path.iterdir())


def test_a_graph_that_differs_is_not_written(model, clean, tmp_path):
    fickle = Wrapped(model, lambda logits: logits * (1 + torch.compiler.is_exporting()))
    with pytest.raises(ValueError, match="scores differ in ONNX Runtime"):
        meetsafe.export(fit(fickle, clean[:100]), tmp_path / "guard.onnx")
    assert not any(tmp_path.iterdir())

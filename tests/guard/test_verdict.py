import io
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import write_folder


@pytest.fixture(scope="module")
def verdict(guard, fresh):
    return guard(torch.cat([fresh[:11], torch.ones(1, 1, 28, 28).tril()]))


MASK = [index in {2, 11} for index in range(12)]
SELECTIONS = [
    *[(3, [3]), (-1, [11]), (np.int64(3), [3]), (torch.tensor(3), [3]), (torch.tensor([3]), [3])],
    *[(slice(1, 3), [1, 2]), (slice(2, None, -1), [2, 1, 0]), ([5, 0], [5, 0]), ([], [])],
    *[(kind(MASK), [2, 11]) for kind in (list, torch.tensor, np.array, pd.Series)],
]


@pytest.mark.parametrize(("which", "rows"), SELECTIONS)
def test_a_verdict_is_indexed_by_image(verdict, which, rows):
    part = verdict[which]
    assert torch.equal(part.logits, verdict.logits[rows])
    assert all(
        torch.equal(part.signals[name], each[rows]) for name, each in verdict.signals.items()
    )
    assert list(part) == [list(verdict)[row] for row in rows]
    assert len(part.to_pandas()) == len(rows)


def test_a_wrong_index_is_refused(verdict):
    with pytest.raises(IndexError):
        verdict[12]
    with pytest.raises(TypeError, match=r"verdict\.flagged"):
        verdict["flagged"]


def test_a_verdict_becomes_a_table_with_its_files(guard, fresh, tmp_path):
    paths = write_folder(tmp_path, fresh[:4])
    verdict = pickle.loads(pickle.dumps(guard(tmp_path)))
    for table in (verdict.to_pandas(), pd.DataFrame(verdict)):
        assert table["file"].tolist() == list(map(str, paths))
        assert table["p_value"].tolist() == verdict.p_value.tolist()
        assert table["flagged"].dtype == bool
    assert verdict[2].files == [str(paths[2])]


def test_a_verdict_shows_its_first_rows(verdict):
    title, header, *rows, last = repr(verdict).splitlines()
    assert title == f"Verdict: {sum(verdict.flagged.tolist())} of 12 flagged"
    assert header.split() == ["image", "label", "flagged", "p_value", "signal"]
    assert [row.split()[1] for row in rows] == list(map(str, verdict.label[:10].tolist()))
    assert last == "... and 2 more"


class Socket:
    """A file object that can be read only once."""

    def __init__(self, content):
        self.read = io.BytesIO(content).read


def test_bytes_and_file_objects_are_judged_as_their_files(guard, fresh, tmp_path):
    (path,) = write_folder(tmp_path, fresh[:1])
    content, expected = path.read_bytes(), pytest.approx(guard(path).score.item(), abs=0.05)
    with path.open("rb") as file:
        file.seek(5)
        forms = [content, bytearray(content), memoryview(content), io.BytesIO(content), file]
        assert [guard(form).score.item() for form in [*forms, Socket(content)]] == [expected] * 6
        rows = list(guard.scan([*forms, Socket(content), b"", b"junk"]))
        assert file.tell() == 5
    assert [row.get("score") for row in rows] == [expected] * 6 + [None] * 2
    assert [row["file"] for row in rows[3:5]] == ["image 3", str(path)]
    with path.open() as text, pytest.raises(ValueError, match="mode 'rb'"):
        guard(text)


def test_the_images_of_a_stream_are_numbered_through(guard, fresh, tmp_path):
    (path,) = write_folder(tmp_path, fresh[:1])
    stream, names = [fresh[:2], path, fresh[:1]], ["image 0", "image 1", str(path), "image 3"]
    assert [row["file"] for row in guard.scan(iter(stream))] == guard(iter(stream)).files == names

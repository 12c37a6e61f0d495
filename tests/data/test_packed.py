import gzip
import io
import json
import struct
import tarfile
import tempfile
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from helpers import picture, smooth_images
from pyarrow import parquet

from meetsafe import MeetSafeWarning
from meetsafe.attacks.file_names import output_names
from meetsafe.data.geometry import Geometry
from meetsafe.data.images import ImageSet
from meetsafe.data.labels import Classes, classes_in, find_labels
from meetsafe.data.packed import member
from meetsafe.data.sources import packed, single_source, sources

IMAGES = smooth_images(4)
LABELS, NAMES = [1, 0, 1, 0], ["zebra", "ant"]
ARCHIVES = ["zip", "tar", "tar.gz", "tar.bz2", "tar.xz"]
pytestmark = pytest.mark.filterwarnings("error")


def png(image):
    picture(image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


FILES = [png(image) for image in IMAGES]


def pack(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w:" + path.suffix[1:].replace("tar", "")) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


def table(path, rows=slice(None), names=NAMES, labels=LABELS, files=FILES):
    """Write a table as Hugging Face does for CIFAR-100."""
    features = {"fine_label": {"names": names, "_type": "ClassLabel"}, "img": {"_type": "Image"}}
    images = [{"bytes": content, "path": "a.png"} for content in files]
    columns = {"coarse_label": [7] * len(files), "img": images, "fine_label": labels}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    made = pa.table({key: cells[rows] for key, cells in columns.items()}, metadata=about)
    if path.suffix == ".parquet":
        parquet.write_table(made, path, row_group_size=3)
    else:
        with pa.ipc.new_stream(path, made.schema) as stream:
            stream.write_table(made)
    return path


def read(images, classes=None):
    source = single_source(images, 3)
    backward = ImageSet.of(source, Geometry(3, 16, 16), 3)[::-1]
    assert torch.equal(torch.cat(list(backward)).flip(0), IMAGES)
    return find_labels(source, None, classes or Classes(2))


def scanned(images):
    """Return each row's name with its error, or None."""
    rows = []
    for source in sources(images, 3):
        for batch in ImageSet.of(source, Geometry(3, 16, 16), 3).batches():
            rows += [(source.name(row), batch.errors.get(i)) for i, row in enumerate(batch.rows)]
    return rows


LAYOUTS = {
    "folders": {f"./set/{LABELS[i]}/{i}.png": FILES[i] for i in range(4)},
    "label file": {f"set/images/{i}.png": FILES[i] for i in range(4)}
    | {"set/labels.csv": b"id,target\n0,1\n1,0\n2,1\n3,0\n"},
    "cls": {f"a/{i}.cls": b"%d\n" % LABELS[i] for i in range(4)}
    | {f"a/{i}.png": FILES[i] for i in range(4)},
    "json": {f"{i}.png": FILES[i] for i in range(4)}
    | {f"{i}.json": b'{"label": %d}' % LABELS[i] for i in range(4)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("suffix", ARCHIVES)
def test_an_archive_gives_its_images_and_labels(tmp_path, suffix, layout, monkeypatch):
    path = pack(tmp_path / f"a.{suffix}", LAYOUTS[layout])
    monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")
    assert read(path).indices.tolist() == LABELS
    assert [error for _, error in scanned(path)] == [None] * 4
    assert list(tmp_path.iterdir()) == [path]


def test_shards_are_one_data_set(tmp_path):
    shards = [
        pack(tmp_path / f"test-{i}.{suffix}", {"0.png": FILES[i], "0.cls": b"%d" % LABELS[i]})
        for i, suffix in enumerate(ARCHIVES[:4])
    ]
    assert read(shards).indices.tolist() == read(tmp_path).indices.tolist() == LABELS
    assert scanned(tmp_path) == [(f"{shard}/0.png", None) for shard in shards]
    pack(tmp_path / "train-0.tar", {"0.png": FILES[0]})
    with pytest.raises(ValueError, match=r"several splits \(test, train\)"):
        single_source(tmp_path, 3)


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_a_table_gives_its_images_labels_and_class_names(tmp_path, suffix):
    table(tmp_path / f"0.{suffix}", slice(1))
    last = table(tmp_path / f"1.{suffix}", slice(1, 4))
    labels = read(tmp_path)
    assert (labels.indices.tolist(), labels.names) == (LABELS, NAMES)
    assert classes_in(single_source(tmp_path, 3), None) == Classes(2, NAMES)
    assert read(tmp_path, Classes(3, ["Ant", "bee", "Zebra"])).indices.tolist() == [0, 2, 0, 2]
    assert scanned(tmp_path)[-1] == (f"{last}[2]", None)
    table(tmp_path / f"2.{suffix}", names=NAMES[::-1])
    with pytest.raises(ValueError, match="number their classes differently"):
        find_labels(single_source(tmp_path, 3), None, Classes(2))


def test_other_tables(tmp_path):
    assert read(table(tmp_path / "secret.parquet", labels=[-1] * 4)) is None
    parquet.write_table(pa.table({"data": FILES, "target": LABELS}), path := tmp_path / "a.parquet")
    assert read(path).indices.tolist() == LABELS
    parquet.write_table(pa.table({"url": ["a"]}), path)
    with pytest.raises(ValueError, match="no column of image files among url"):
        read(path)
    rows = scanned(table(path, files=[FILES[0], None, b"junk", FILES[1]]))
    assert [error is None for _, error in rows] == [True, False, False, True]


@pytest.mark.parametrize(
    "row",
    [
        lambda file, label: {"img": file, "fine_label": label, "coarse_label": 9},
        lambda file, label: {"__key__": "a", "jpg": file, "cls": b"%d" % label},
        lambda file, label: {"image": {"bytes": file, "path": None}, "label": label},
    ],
)
def test_rows_of_a_data_set_keep_their_labels(row):
    rows = list(map(row, FILES, LABELS))
    assert read(rows).indices.tolist() == read(iter(rows)).indices.tolist() == LABELS
    assert [len(source) for source in sources(iter(rows * 20), 3)] == [64, 16]


@pytest.mark.parametrize("suffix", ARCHIVES[:3])
def test_a_scan_reports_every_member_that_may_be_an_image(tmp_path, suffix):
    inner = pack(tmp_path / "inner.zip", {"a.png": FILES[0]}).read_bytes()
    good = {".hidden/x.txt": FILES[0], "x.cls": FILES[1], "z.png": FILES[2]}
    bad = {"cut.png": FILES[0][:60], "inner.zip": inner, "inner": inner, "empty.jpg": b""}
    path = pack(tmp_path / f"a.{suffix}", bad | good | {"notes.txt": b"text"})
    with pytest.warns(MeetSafeWarning, match="skipped 1 not an image: notes.txt"):
        rows = {name.removeprefix(f"{path}/"): error for name, error in scanned(path)}
    assert {name: error is None for name, error in rows.items()} == {
        name: name in good for name in bad | good
    }
    assert "not opened" in rows["inner.zip"]


def test_an_archive_among_uploads_is_opened_and_an_image_named_as_one_is_judged(tmp_path):
    (tmp_path / "a.zip").write_bytes(FILES[0])
    pack(tmp_path / "b.tar", {"c.png": FILES[1]})
    (tmp_path / "d.tgz").write_bytes(bytes(range(256)))
    rows = [
        (str(Path(name).relative_to(tmp_path)), bool(error)) for name, error in scanned(tmp_path)
    ]
    assert rows == [("a.zip", False), ("b.tar/c.png", False), ("d.tgz", True)]


def test_a_member_with_a_wrong_checksum_or_size_is_one_error(tmp_path):
    path = pack(tmp_path / "a.zip", {"a.png": FILES[0], "b.png": bytes(10**7), "c.png": FILES[1]})
    content = path.read_bytes().replace(struct.pack("<I", 10**7), struct.pack("<I", 99))
    path.write_bytes(content)
    tracemalloc.start()
    rows = scanned(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [bool(error) for _, error in rows] == [False, True, False] and peak < 5e6


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("damage", ["cut", "cut between files", "header", "appended"])
def test_a_damaged_tar_never_ends_in_silence(tmp_path, damage, compress):
    path = pack(tmp_path / "a.tar", {"a.png": FILES[0], "b.png": FILES[1]})
    whole = path.read_bytes()
    second = whole.index(b"b.png")
    damaged = {
        "cut": whole[: second + 600],
        "cut between files": whole[:second],
        "header": whole.replace(b"b.png", b"c.png"),
        "appended": whole + whole,
    }
    path.write_bytes(compress(damaged[damage]))
    first, *_, last = scanned(path)
    assert first == (f"{path}/a.png", None)
    assert last[0] == str(path) and "cannot be read" in last[1]
    with pytest.raises(ValueError, match=r"a\.tar: cannot be read"):
        single_source(path, 3)


def test_a_link_is_not_followed(tmp_path):
    (secret := tmp_path / "secret.png").write_bytes(FILES[0])
    with tarfile.open(path := tmp_path / "a.tar", "w") as archive:
        link = tarfile.TarInfo("a.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(secret)
        archive.addfile(link)
    assert "link" in scanned(path)[0][1]


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.GNUTYPE_LONGNAME])
def test_a_tar_that_states_a_huge_size_is_refused_at_once(tmp_path, kind):
    entry = tarfile.TarInfo("a.png")
    entry.type, entry.size = kind, 8 * 10**9
    (path := tmp_path / "a.tgz").write_bytes(gzip.compress(entry.tobuf()))
    assert ("bomb" if kind == tarfile.REGTYPE else "too long") in scanned(path)[-1][1]


@pytest.mark.parametrize("suffix", ["zip", "tar.gz", "tar.bz2", "parquet"])
def test_a_bomb_is_refused(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(member, "FREE_BYTES", 0)
    path, files = tmp_path / f"a.{suffix}", [bytes(10**6)] * 8
    if suffix == "parquet":
        parquet.write_table(pa.table({"image": files}), path, compression="zstd")
    else:
        pack(path, {f"{i}.png": content for i, content in enumerate(files)})
    with pytest.raises(ValueError, match="more than 200 times its size"):
        single_source(path, 3)


def test_a_compressed_tar_is_scanned_in_parts_and_held_only_up_to_a_limit(tmp_path, monkeypatch):
    noise = np.random.default_rng(0).bytes
    files = {f"{i}.png": noise(10_000) for i in range(30)}
    monkeypatch.setattr(packed, "SCANNED_BYTES", 50_000)
    monkeypatch.setattr(packed, "MAX_HELD_BYTES", 100_000)
    path = pack(tmp_path / "a.tar.gz", files)
    assert [len(source) for source in sources(path, 3)] == [5] * 6
    with pytest.raises(ValueError, match="give fewer shards"):
        single_source(path, 3)
    assert len(single_source(pack(tmp_path / "a.tar", files), 3)) == 30


def test_names_in_an_archive_cannot_lead_out_of_an_output_folder(tmp_path):
    names = ["../../a.png", "/etc/b.png", "..\\c.png", "C:/d.png"]
    source = single_source(pack(tmp_path / "a.tar", dict(zip(names, FILES, strict=True))), 3)
    found = [name.as_posix() for name in output_names(source, ".png")]
    assert found == ["_/_/a.png", "etc/b.png", "_/c.png", "C_/d.png"]


@pytest.mark.filterwarnings("ignore")
def test_hugging_face_data_sets_in_every_form(tmp_path):
    import datasets

    kinds = {"photo": datasets.Image(), "animal": datasets.ClassLabel(names=NAMES)}

    def made(files):
        columns = {"photo": [{"bytes": file, "path": None} for file in files], "animal": LABELS}
        return datasets.Dataset.from_dict(columns, datasets.Features(kinds))

    data, broken = made(FILES), made([*FILES[:3], b"junk"])
    data.to_parquet(tmp_path / "a.parquet")
    data.save_to_disk(tmp_path / "saved")
    held = data, data.with_format("torch"), data.to_iterable_dataset()
    for form in (*held, tmp_path / "a.parquet", tmp_path / "saved"):
        labels = read(form)
        assert (labels.indices.tolist(), labels.names) == (LABELS, NAMES)
    for form in (broken, broken.to_iterable_dataset()):
        assert [bool(error) for _, error in scanned(form)] == [False, False, False, True]
        assert single_source(form, 3).holds_files
    transformed = data.with_transform(lambda rows: {"image": [IMAGES[0]] * len(rows["photo"])})
    assert torch.equal(single_source(transformed, 3).pixels(2), IMAGES[0])
    with pytest.raises(ValueError, match="give one split of the data set, which has test"):
        read(datasets.DatasetDict(test=data))


@pytest.mark.filterwarnings("default")
def test_the_commands_take_an_archive(command, guard_file, model_name, correct, tmp_path):
    images, labels = (part[:6] for part in correct)
    files = {f"set/{labels[i]}/{i}.png": png(images[i]) for i in range(6)}
    path, model = (
        pack(tmp_path / "a.tar.gz", files | {"set/0/bad.png": b""}),
        ("--model", model_name),
    )
    scan = command("scan", guard_file, path, *model, "--format", "jsonl")
    *rows, bad = map(json.loads, scan.stdout.splitlines())
    assert [row["label"] for row in rows] == labels.tolist()
    assert (bad, scan.exit_code) == (
        {"file": f"{path}/set/0/bad.png", "error": "the file is empty"},
        2,
    )
    path = pack(tmp_path / "a.zip", files)
    attack = command(
        "attack", model_name, path, "-o", tmp_path / "out", "--attack", "fgsm", "--eps", "8/255"
    )
    assert attack.exit_code == 0, attack.output
    written = (tmp_path / "out" / "labels.csv").read_text().splitlines()[1:]
    assert written == [f"./{label}/{i}.png,{label}" for i, label in enumerate(labels.tolist())]

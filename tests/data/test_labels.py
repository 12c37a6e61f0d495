import csv
import io

import pytest
import torch
from helpers import smooth_images, write_folder

from meetsafe import MeetSafeWarning
from meetsafe.data.labels import Classes, class_indices, find_labels
from meetsafe.data.sources import single_source

ANIMALS = Classes(3, ["tabby, tabby cat", "dog", "sea lion"])


def labels_in(folder, names, classes=ANIMALS, sheet=None):
    write_folder(folder, smooth_images(len(names)), names)
    if sheet is not None:
        (folder / "labels.csv").write_bytes(sheet if isinstance(sheet, bytes) else sheet.encode())
    return find_labels(single_source(folder, 3), None, classes)


@pytest.mark.parametrize(
    "sheet",
    [
        "file,label\na.png,2\nsub/é.png,0\n",
        "\ufeffFile;Label\r\na.png;2,0\r\n;\r\nsub\\é.png;0,0\r\n",
        'My labels\n\n"label"\t"file"\t"note"\n"2"\t"a.png"\t"x, y"\n0\t./sub/e\u0301.png\t\n',
        "sep=;\n FILE ; LABEL \n A.PNG ; Sea_Lion \nsub/é.png;tabby cat\nother.png;1\n",
        "file,label\na.png,2.000000e+00\nsub/é.png,0E+00\n",
        ",file,label\r0,a.png,2.0\r,file,label\r1,sub/é.png,0.0\r",
    ],
)
def test_label_files_as_spreadsheets_save_them(tmp_path, sheet):
    assert labels_in(tmp_path, ["a.png", "sub/é.png"], sheet=sheet).indices.tolist() == [2, 0]


@pytest.mark.parametrize(
    "name", ["a\nb.png", "a\r\nb.png", "a\rb.png", "a\u2028\x0cb.png", 'a,"b.png']
)
def test_any_file_name_that_the_csv_module_writes_is_read_back(tmp_path, name):
    csv.writer(sheet := io.StringIO()).writerows([("file", "label"), (name, 2), ("z.png", 1)])
    assert labels_in(tmp_path, [name, "z.png"], sheet=sheet.getvalue()).indices.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("sheet", "message"),
    [
        ("a.png,1\n", "no header row"),
        ("file,label\nb.png,1\n", r"no label for a\.png"),
        ("file,label\na.png,\n", r"no label for a\.png"),
        ("file,label\na.png,1\na.png,2\n", "line 3: a second, different label"),
        ("file,label,label\na.png,1,2\n", "clash"),
        ("file,label\na.png,3\n", "from 0 to 2"),
        ("file,label\na.png,1.000\n", "neither a class index nor a name"),
        ("file,label\na.png,wolf\n", "'wolf' is neither"),
        ("file,label\na.png,1\n".encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_an_ambiguous_label_file_is_refused(tmp_path, sheet, message):
    with pytest.raises(ValueError, match=message):
        labels_in(tmp_path, ["a.png"], sheet=sheet)


def test_some_classes_folders_keep_the_models_indices(tmp_path):
    named = labels_in(tmp_path / "named", ["dog/a.png", "sea_lion/b.png"])
    numbered = labels_in(tmp_path / "numbered", ["3/a.png", "7/b.png"], Classes(10))
    assert (named.indices.tolist(), numbered.indices.tolist()) == ([1, 2], [3, 7])
    with pytest.warns(MeetSafeWarning, match="1 of the model's 3 classes have no image: tabby"):
        named.note_absent(ANIMALS)


def test_unknown_folder_names_count_only_when_there_is_one_a_class(tmp_path):
    with pytest.warns(MeetSafeWarning, match="text order"):
        assert labels_in(tmp_path, ["b/1.png", "a/2.png"], Classes(2)).indices.tolist() == [0, 1]
    with pytest.warns(MeetSafeWarning, match="give no labels"):
        assert labels_in(tmp_path, ["b/1.png", "a/2.png"], Classes(3)) is None


def test_it_says_when_text_order_fits_the_model_better(tmp_path):
    labels = labels_in(tmp_path, [f"{index}/a.png" for index in range(12)], Classes(12))
    with pytest.warns(MeetSafeWarning, match="in text order.*100.0%"):
        labels.check_against(torch.arange(12), Classes(12))


@pytest.mark.parametrize("labels", [[0, 1], [0, 1, 3], [0, -1, 1], [0, 0.5, 1], torch.eye(3)])
def test_wrong_labels_are_refused(labels):
    with pytest.raises(ValueError, match="labels"):
        class_indices(labels, 3, ANIMALS)


@pytest.mark.parametrize(
    "sheet",
    [
        "id,target\n007,2\nb.v2,0\n",
        "Image ID,Class_ID\n7,2\nB.V2,0\n",
        "image_id,category\n7.0,sea lion\nsub/b.v2,tabby\n",
        "id,filepath,class_id,category\n1,/data/x/007.png,2,a\n2,C:\\x\\sub\\b.v2.png,0,b\n",
        "id,file_name,target,label\nb.v2,007.png,1,2\n007,b.v2.png,1,0\n",
    ],
)
def test_label_files_with_other_headings_and_shorter_or_longer_names(tmp_path, sheet):
    assert labels_in(tmp_path, ["007.png", "sub/b.v2.png"], sheet=sheet).indices.tolist() == [2, 0]


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        (["a.png", "a.jpg"], "a,1"),
        (["x/a.png", "y/a.png"], "a,1"),
        (["x/a.png"], "y/a.png,1"),
        (["a.png", "x/a.png"], "x/a,1"),
        (["a.png", "x/a.png"], "a,1"),
        (["a.png"], "x/a.png,1\ny/a.png,2"),
        (["01.png", "1.png"], "1,1"),
        (["a.png"], "a.jpg,1"),
    ],
)
def test_an_image_never_takes_the_label_of_another(tmp_path, names, rows):
    with pytest.raises(ValueError, match="no label for"):
        labels_in(tmp_path, names, sheet=f"id,label\n{rows}\n")


def test_ids_that_differ_only_in_zeros_or_case_keep_their_own_labels(tmp_path):
    names, sheet = ["01.png", "1.png", "A.png", "a.jpg"], "id,label\n1,0\n01,1\na,2\nA,1\n"
    assert labels_in(tmp_path, names, sheet=sheet).indices.tolist() == [1, 0, 1, 2]


def test_words_in_a_label_file_name_the_classes_as_folders_do(tmp_path):
    with pytest.warns(MeetSafeWarning, match="text order: cat, dog"):
        labels = labels_in(tmp_path, ["a.png", "b.png"], Classes(2), "id,category\na,dog\nb,cat\n")
    assert (labels.indices.tolist(), labels.names) == ([1, 0], ["cat", "dog"])

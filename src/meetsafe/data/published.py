"""Published data sets. torchvision reads and downloads those that it knows."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from meetsafe.data.folders import find_images
from meetsafe.data.sources import ArraySource, FileSource, Source, single_source
from meetsafe.support.choices import DATA_SETS
from meetsafe.support.feedback import first_line

TORCHVISION = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "stl10": "STL10",
}
TINY_IMAGENET = "http://cs231n.stanford.edu/tiny-imagenet-200.zip"
TINY_IMAGENET_MD5 = "90528d7ca1a48142e341f4ef8d21d0de"


@dataclass(frozen=True)
class Labelled:
    """Images with labels, given as numbers or names. If `labels` is None, the source's are used."""

    source: Source
    labels: Any = None
    class_names: list[str] | None = None


def _from_torchvision(name: str, split: str, root: Path) -> Labelled:
    from torchvision import datasets

    which = {"split": split} if name == "stl10" else {"train": split == "train"}
    data = getattr(datasets, TORCHVISION[name])(root, download=True, **which)
    labels = np.asarray(data.labels if name == "stl10" else data.targets)
    images = data.data if data.data.ndim == 4 else data.data[:, None]
    return Labelled(ArraySource(images, None), labels, getattr(data, "classes", None))


def _tiny_imagenet(split: str, root: Path) -> Labelled:
    """Load Tiny ImageNet. Its test images have no labels, so the validation set is used instead."""
    if not (folder := root / "tiny-imagenet-200").is_dir():
        from torchvision.datasets.utils import download_and_extract_archive

        download_and_extract_archive(TINY_IMAGENET, root, md5=TINY_IMAGENET_MD5)
    names = sorted((folder / "wnids.txt").read_text().split())
    if split == "train":
        pairs = [
            (p, name) for name in names for p in find_images(folder / "train" / name / "images")
        ]
    else:
        rows = map(str.split, (folder / "val" / "val_annotations.txt").read_text().splitlines())
        pairs = [(folder / "val" / "images" / row[0], row[1]) for row in rows if row]
    paths, labels = zip(*pairs, strict=True)
    # As indices, the labels also suit a model that has no class names.
    index_of = {name: index for index, name in enumerate(names)}
    return Labelled(FileSource(paths), np.array([index_of[each] for each in labels]), names)


def published(name: str, split: str, root: Path) -> Labelled:
    """Load the "train" or "test" split from `NAME-SPLIT.npz` in `root`, or else as published."""
    if (archive := root / f"{name}-{split}.npz").is_file():
        return Labelled(single_source(archive, None))
    try:
        if name in TORCHVISION:
            return _from_torchvision(name, split, root)
        return _tiny_imagenet(split, root)
    except ImportError as error:
        raise ValueError(f"{name} needs meetsafe's [torchvision] extra, or {archive}") from error
    except (OSError, RuntimeError) as error:
        raise ValueError(
            f"{name} is not in {root} and could not be downloaded ({first_line(error)}); put its "
            f"published files there, or {archive.name}"
        ) from error


def named_or_own(data: str, test: Path | None, root: Path) -> tuple[Labelled, Labelled | None]:
    """Return the training and test images, given a data set's name or paths."""
    testing = None if test is None else Labelled(single_source(test, None))
    if data.lower() in DATA_SETS:
        name = data.lower()
        return published(name, "train", root), testing or published(name, "test", root)
    if not Path(data).exists():
        raise ValueError(f"{data} is no file, folder or data set ({', '.join(DATA_SETS)})")
    return Labelled(single_source(data, None)), testing

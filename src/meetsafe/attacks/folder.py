"""Writing attacked images as files, and judging the files."""

import csv
import io
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from meetsafe.attacks.campaign import Campaign
from meetsafe.data.folders import LABEL_FILE, MANIFEST
from meetsafe.data.geometry import to_picture
from meetsafe.data.sources import FileSource, Source
from meetsafe.support.choices import IMAGE_FORMATS
from meetsafe.support.feedback import warn
from meetsafe.support.storage import write_atomically

JPEG_QUALITY = 95


def output_names(source: Source, suffix: str) -> list[Path]:
    """Each image's relative name with the new suffix. Clashing names keep the old one too."""
    if not isinstance(source, FileSource):
        return [Path(f"{row:0{len(str(len(source)))}}{suffix}") for row in range(len(source))]
    folder = source.folder
    names = [path.relative_to(folder) if folder else Path(path.name) for path in source.paths]
    wanted = Counter(str(name.with_suffix(suffix)).casefold() for name in names)
    taken: set[str] = set()
    for row, name in sorted(enumerate(names), key=lambda pair: pair[1].suffix != suffix):
        new = name.with_suffix(suffix)
        if name.suffix != suffix and wanted[str(new).casefold()] > 1:
            new = name.with_name(name.name + suffix)
        while str(new).casefold() in taken:
            new = new.with_name(new.name + suffix)
        taken.add(str(new).casefold())
        names[row] = new
    return names


def _entries(campaign: Campaign, folder: Path, form: str) -> Iterator[dict[str, Any]]:
    names, classifier = (
        output_names(campaign.images.source, IMAGE_FORMATS[form]),
        campaign.objective.classifier,
    )
    for batch, result in campaign.batches():
        for position, error in batch.errors.items():
            yield {"source": campaign.images.name(batch.rows[position]), "error": error}
        good = [position for position in range(len(batch.rows)) if position not in batch.errors]
        rows = batch.rows[good].tolist()
        for position, row in zip(good, rows, strict=True):
            (folder / names[row]).parent.mkdir(parents=True, exist_ok=True)
            to_picture(result.images[position]).save(
                folder / names[row], form, quality=JPEG_QUALITY
            )
        if not rows:
            continue
        # What counts is what a reader of the files gets.
        saved = torch.cat(list(classifier.images(FileSource([folder / names[r] for r in rows]))))
        predicted, flagged = campaign.objective.decide(saved.to(classifier.device))
        distances = campaign.budget.distance(saved, batch.pixels[good].cpu()).tolist()
        for row, answer, flag, distance in zip(
            rows, predicted.tolist(), flagged.tolist(), distances, strict=True
        ):
            label = int(campaign.labels[row])
            target = None if campaign.targets is None else int(campaign.targets[row])
            yield {
                "file": names[row].as_posix(),
                "source": campaign.images.name(row),
                "true_label": label,
                "target": target,
                "label": answer,
                "flagged": None if campaign.objective.threshold is None else flag,
                "success": not flag and (answer != label if target is None else answer == target),
                "distance": distance,
            }


def write_attacked(campaign: Campaign, name: str, folder: Path, form: str) -> dict[str, Any]:
    """Attack and write a batch at a time, then write the manifest and the true labels."""
    if folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder}: is not empty; choose a new folder, so that nothing is lost")
    if campaign.images.geometry.channels not in {1, 3}:
        raise ValueError("only grey and RGB images can be written as files")
    if form != "png":
        warn(f"{form} is lossy: it undoes many attacks, and moves images out of the budget")
    budget = campaign.budget
    entries = list(_entries(campaign, folder, form))
    manifest = {
        "attack": name,
        "settings": asdict(campaign.attack),
        "norm": budget.norm,
        "eps": budget.eps if budget.bounded else None,
        "seed": campaign.seed,
        "images": entries,
    }
    sheet = io.StringIO()
    # The leading ./ keeps a name such as =1+1.png from being a formula.
    labelled = [(f"./{e['file']}", e["true_label"]) for e in entries if "file" in e]
    csv.writer(sheet).writerows([("file", "label"), *labelled])
    write_atomically(folder / LABEL_FILE, sheet.getvalue().encode(errors="replace"))
    write_atomically(folder / MANIFEST, json.dumps(manifest, indent=1, allow_nan=False).encode())
    return manifest

"""Writing attacked images to a folder, with a manifest and their true labels.

Each image is listed in the manifest, with its checksum, before it is written. So however a run
ends, the manifest accounts for every image, and a rerun can tell them from the user's files.
"""

import csv
import hashlib
import io
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from meetsafe.attacks.campaign import Campaign
from meetsafe.attacks.channels import Through
from meetsafe.attacks.field.common import OwnBudget
from meetsafe.attacks.file_names import output_names
from meetsafe.data.folders import LABEL_FILE, MANIFEST
from meetsafe.data.geometry import to_picture
from meetsafe.data.sources import Uploads
from meetsafe.support.choices import IMAGE_FORMATS
from meetsafe.support.feedback import short_list, warn
from meetsafe.support.storage import PARTIAL_FILES, write_atomically

Entry = dict[str, Any]

JPEG_QUALITY = 95
UNFINISHED = {"format": "meetsafe-attack", "complete": False}
# An unfinished manifest has one entry on each line, and new entries are written over this ending.
ENDING = b"\n]}"


def _start_manifest(folder: Path, about: Entry) -> None:
    opening = json.dumps(UNFINISHED | about | {"images": []}, allow_nan=False).removesuffix("]}")
    write_atomically(folder / MANIFEST, opening.encode() + ENDING)


def _extend_manifest(folder: Path, entry: Entry, *, is_first: bool) -> None:
    line = ("\n" if is_first else ",\n") + json.dumps(entry, allow_nan=False)
    with (folder / MANIFEST).open("r+b") as file:
        file.seek(-len(ENDING), os.SEEK_END)
        file.write(line.encode() + ENDING)


def _unfinished_entries(folder: Path) -> list[Entry] | None:
    """Return the entries of an interrupted run in this folder, or None if there was none."""
    content = (folder / MANIFEST).read_bytes() if (folder / MANIFEST).is_file() else b""
    if not content.startswith(json.dumps(UNFINISHED).removesuffix("}").encode()):
        return None
    entries = []
    # A full disk may have cut the last line short, so each is read by itself.
    for line in content.splitlines()[1:]:
        with suppress(ValueError):
            entries.append(json.loads(line.rstrip(b",")))
    return entries


def prepare_folder(folder: Path, inputs: Path) -> None:
    """Check that the output folder is new or empty, or remove what an interrupted run wrote there.

    Raises:
        ValueError: The folder holds something other than an interrupted run, or holds the inputs.
    """
    if not folder.exists() or not any(folder.iterdir()):
        return
    entries = _unfinished_entries(folder)
    if entries is None or inputs.resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"{folder}: is not empty; choose a new folder, so that nothing is lost")
    checksums = {folder / entry["file"]: entry["sha256"] for entry in entries if "file" in entry}
    for path in list(folder.rglob("*")):
        is_listed = path in checksums and path.is_file()
        if path.match(PARTIAL_FILES) or (
            is_listed and _sha256(path.read_bytes()) == checksums[path]
        ):
            path.unlink()
            with suppress(OSError):
                # This stops at the first folder that is not empty: the manifest's, at the latest.
                os.removedirs(path.parent)
    (folder / LABEL_FILE).unlink(missing_ok=True)
    _start_manifest(folder, {})


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _encoded(pixels: Tensor, form: str) -> bytes:
    to_picture(pixels).save(file := io.BytesIO(), form, quality=JPEG_QUALITY)
    return file.getvalue()


def _attacked(campaign: Campaign, names: list[Path], form: str) -> Iterator[tuple[Entry, bytes]]:
    """Yield each image's manifest entry and its file's content, which is empty after an error."""
    classifier = campaign.objective.classifier
    for batch, result in campaign.batches():
        for position, error in batch.errors.items():
            yield {"source": campaign.images.name(batch.rows[position]), "error": error}, b""
        good = [position for position in range(len(batch.rows)) if position not in batch.errors]
        if not good:
            continue
        contents = [_encoded(result.images[position], form) for position in good]
        # Judge the decoded files, since that is what their readers will get.
        saved = torch.cat(list(classifier.images(Uploads([("", each) for each in contents]))))
        predicted, flagged = campaign.objective.decide(saved.to(classifier.device))
        if isinstance(campaign.attack, Through):
            # The budget limits the image that was sent, and the file holds the one received.
            distances = result.distance[good].tolist()
        else:
            distances = campaign.budget.distance(saved, batch.pixels[good].cpu()).tolist()
        goal = campaign.goal[torch.tensor(batch.rows[good])]
        success = goal.is_met(predicted.cpu(), flagged.cpu())
        for place, (row, content) in enumerate(zip(batch.rows[good], contents, strict=True)):
            entry = {
                "file": names[row].as_posix(),
                "source": campaign.images.name(row),
                "true_label": int(goal.labels[place]),
                "target": None if goal.targets is None else int(goal.targets[place]),
                "label": int(predicted[place]),
                "flagged": None if campaign.objective.threshold is None else bool(flagged[place]),
                "success": bool(success[place]),
                "distance": distances[place],
                "sha256": _sha256(content),
            }
            yield entry, content


def described(campaign: Campaign) -> Entry:
    """Return the manifest's account of an attack: its options, budget, channel and seed."""
    attack, channel, budget = campaign.attack, None, campaign.budget
    if isinstance(attack, Through):
        channel, attack = attack.text, attack.attack
    return {
        "settings": asdict(attack),
        "budget": attack.describe() if isinstance(attack, OwnBudget) else str(budget),
        "norm": budget.norm,
        "eps": budget.eps if budget.bounded else None,
        "channel": channel,
        "harmless": list(campaign.goal.allowed),
        "seed": campaign.seed,
    }


def write_attacked(campaign: Campaign, name: str, folder: Path, form: str) -> list[Entry]:
    """Run an attack, and write its images, manifest.json and labels.csv.

    Args:
        campaign: The attack and its images.
        name: The attack's name, for the manifest.
        folder: A folder that `prepare_folder` has accepted.
        form: "png" or "jpeg".

    Returns:
        The manifest's entry for each image.

    Raises:
        ValueError: The images cannot be written as files, or would replace other files.
    """
    if campaign.images.geometry.channels not in {1, 3}:
        raise ValueError("only grey and RGB images can be written as files")
    names = output_names(campaign.images.source, IMAGE_FORMATS[form])
    if taken := [each for each in names if os.path.lexists(folder / each)]:
        raise ValueError(f"{folder}: would replace {short_list(taken)}; choose a new folder")
    if form != "png":
        warn(f"{form} is lossy: it undoes many attacks, and moves images out of the budget")
    about = {"attack": name} | described(campaign)
    _start_manifest(folder, about)
    entries: list[Entry] = []
    with (folder / LABEL_FILE).open("x", buffering=1, encoding="utf-8", newline="") as file:
        (labels := csv.writer(file)).writerow(["file", "label"])
        for entry, content in _attacked(campaign, names, form):
            _extend_manifest(folder, entry, is_first=not entries)
            entries.append(entry)
            if content:
                # The leading ./ keeps a name such as =1+1.png from being a spreadsheet formula.
                labels.writerow([f"./{entry['file']}", entry["true_label"]])
                write_atomically(folder / entry["file"], content)
    manifest = UNFINISHED | about | {"complete": True, "images": entries}
    write_atomically(folder / MANIFEST, json.dumps(manifest, indent=1, allow_nan=False).encode())
    return entries

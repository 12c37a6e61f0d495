"""Time and peak memory of `meetsafe fit` and `meetsafe scan` as the number of images grows."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image


def write_images(source: Path, count: int, folder: Path) -> None:
    """As an archive and as files. Mirror images double the supply, since duplicates are dropped."""
    images = np.load(source)["images"]
    images = np.concatenate([images, images[:, :, ::-1]])[:count]
    (folder / "files").mkdir(parents=True)
    np.savez(folder / "images.npz", images=images)
    for place, image in enumerate(images):
        Image.fromarray(image).save(folder / "files" / f"{place:06}.jpg", quality=95)


def measure(count: int, *words: object) -> None:
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "meetsafe", *map(str, words)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in {0, 1}:
        sys.exit(f"meetsafe {words[0]} failed")
    elapsed, peak = time.perf_counter() - start, usage.ru_maxrss / 1024
    print(f"| {words[0]} | {count:,} | {elapsed:.1f} s | {peak:,.0f} MiB |", flush=True)


if __name__ == "__main__":
    command = argparse.ArgumentParser(description=__doc__)
    command.add_argument("model")
    command.add_argument("images", type=Path, help="an .npz of at least half the largest count")
    command.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    command.add_argument("--detector", default="default")
    arguments = command.parse_args()
    print("| Command | Images | Time | Peak memory |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        for count in arguments.counts:
            folder, model = Path(temporary, str(count)), arguments.model
            # In another process: a child's peak memory starts from its parent's.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write_images, arguments.images, count, folder).result()
            options = "-o", folder / "guard", "--detector", arguments.detector
            measure(count, "fit", model, folder / "images.npz", *options)
            measure(count, "scan", folder / "guard", folder / "files", "--model", model)

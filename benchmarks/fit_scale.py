"""Time and peak memory of `meetsafe fit` as the number of images grows."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np


def write_images(source: Path, count: int, target: Path) -> None:
    """Mirror images double the supply, since duplicates would be dropped."""
    images = np.load(source)["images"]
    np.savez(target, images=np.concatenate([images, images[:, :, ::-1]])[:count])


if __name__ == "__main__":
    command = argparse.ArgumentParser(description=__doc__)
    command.add_argument("model")
    command.add_argument("images", type=Path, help="an .npz of at least half the largest count")
    command.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    command.add_argument("--detectors", nargs="+", default=["default", "meetsafe"])
    arguments = command.parse_args()
    print("| Detector | Images | Whole command | Peak memory |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for count in arguments.counts:
            # In another process: a child's peak memory starts from its parent's.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write_images, arguments.images, count, Path(folder, "x.npz")).result()
            for name in arguments.detectors:
                fit = ["fit", arguments.model, f"{folder}/x.npz", "-o", f"{folder}/guard"]
                start = time.perf_counter()
                process = subprocess.Popen(
                    [sys.executable, "-m", "meetsafe", *fit, "--detector", name],
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
                _, status, usage = os.wait4(process.pid, 0)
                if status:
                    sys.exit("meetsafe fit failed")
                elapsed, peak = time.perf_counter() - start, usage.ru_maxrss / 1024
                print(f"| {name} | {count:,} | {elapsed:.1f} s | {peak:,.0f} MiB |", flush=True)

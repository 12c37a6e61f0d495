"""The time of `guard(x)` over the bare model's, measured in turns, and the time of `fit`."""

import statistics
import time
from collections.abc import Callable

import torch
from settings import parser, print_header, print_row, setting

import meetsafe

ROUNDS = 7
DETECTORS = ("default", "meetsafe", "bayes")


def seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    with torch.inference_mode():
        work(*arguments)
    return time.perf_counter() - start


def in_batches(work: Callable[..., object], images: torch.Tensor, size: int) -> None:
    for batch in images.split(size):
        work(batch)


if __name__ == "__main__":
    command = parser(__doc__)
    command.add_argument("--count", type=int, default=1024, help="images a round")
    command.add_argument("--batches", type=int, nargs="+", default=[1, 64, 256])
    arguments = command.parse_args()
    chosen = setting(arguments)
    runners = {"bare": chosen.bare}
    print_header("Detector", f"Fit on {len(chosen.fitting):,} images")
    for name in DETECTORS:
        start = time.perf_counter()
        model = chosen.classifier.model
        runners[name] = meetsafe.fit(model, chosen.fitting, detector=name, verbose=False)
        print_row(name, f"{time.perf_counter() - start:.1f} s")
    print_header("Batch", "Bare model, ms an image", *DETECTORS)
    for size in arguments.batches:
        images = chosen.fitting[: min(arguments.count, 32 * size)]
        rounds = [
            [seconds(in_batches, runner, images, size) for runner in runners.values()]
            for _ in range(ROUNDS)
        ]
        bare, *guarded = map(statistics.median, zip(*rounds, strict=True))
        print_row(size, f"{1000 * bare / len(images):.2f}", *(f"{t / bare:.2f}x" for t in guarded))

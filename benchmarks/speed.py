"""Every feature's speed beside its baseline, through the library, the command and the service."""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

import onnxruntime
import pyarrow.parquet
import torch
from clients import post, send_all, serving, upload
from PIL import Image
from settings import Setting, parser, print_header, print_row, setting

import meetsafe
from meetsafe.data.geometry import to_picture
from meetsafe.data.sources import single_source
from meetsafe.models.classifier import Execution

HERE = Path(__file__).parent
MOST_ROUNDS, FRAMES = 9, 16
PEERS = ("attack_speed", "signal_speed", "bayes_speed")

Work = Callable[[], object]


def seconds(work: Work) -> float:
    start = time.perf_counter()
    with torch.no_grad():
        work()
    return time.perf_counter() - start


def each(work: Callable[[torch.Tensor], object], batches: list[torch.Tensor]) -> Work:
    return lambda: [work(batch) for batch in batches]


def run(*words: object) -> None:
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True)
    if done.returncode not in {0, 1}:
        sys.exit(done.stderr.decode())


class Timings:
    def __init__(self, chosen: Setting, arguments: argparse.Namespace, folder: Path) -> None:
        self.chosen, self.arguments, self.folder = chosen, arguments, folder
        self.images = chosen.images[: arguments.count]
        self.guards: dict[str, meetsafe.Guard] = {}

    def in_turn(self, *works: Work) -> list[float]:
        """Each one's median time, over as many rounds as there is time for."""
        rounds, deadline = [], time.perf_counter() + self.arguments.seconds
        while not rounds or (len(rounds) < MOST_ROUNDS and time.perf_counter() < deadline):
            rounds.append([seconds(work) for work in works])
        return [statistics.median(times) for times in zip(*rounds, strict=True)]

    def guard(self, name: str = "default") -> meetsafe.Guard:
        if name not in self.guards:
            variants = {
                "sentinel": {"sentinel": self.arguments.sentinel},
                "plain": {"backbone": None},
            }
            options = variants.get(name, {"detector": name})
            model, clean = self.chosen.classifier.model, self.chosen.fitting
            self.guards[name] = meetsafe.fit(model, clean, verbose=False, **options)
        return self.guards[name]

    @cached_property
    def guard_file(self) -> Path:
        self.served.save(path := self.folder / "guard")
        return path

    @property
    def served(self) -> meetsafe.Guard:
        return self.guard("sentinel" if self.arguments.sentinel else "default")

    def scan_seconds(self, *inputs: Path, guard: Path | None = None, model: str = "") -> float:
        given = guard or self.guard_file, "--model", model or self.arguments.model
        return seconds(partial(run, "-m", "meetsafe", "scan", *given, *inputs))

    @cached_property
    def files(self) -> list[Path]:
        """The photos as they came, or else the images as JPEG files."""
        if (source := Path(self.arguments.images)).is_dir():
            return sorted(source.glob("**/*.jpg"))[-len(self.images) :]
        paths = [self.folder / f"{place}.jpg" for place in range(len(self.images))]
        for path, image in zip(paths, self.images, strict=True):
            to_picture(image).save(path, quality=95)
        return paths

    def fit(self) -> None:
        clean = self.chosen.fitting
        bare = seconds(each(self.chosen.bare, clean.split(self.chosen.classifier.batch_size)))
        print_header(f"Fit on {len(clean):,} images", "Seconds", "Over one bare pass")
        for name in self.arguments.detectors:
            took = seconds(partial(self.guard, name))
            print_row(name, f"{took:.1f}", f"{took / bare:.2f}x")

    def library(self) -> None:
        names = self.arguments.detectors + ["sentinel"] * bool(self.arguments.sentinel)
        guards, classifier = [self.guard(name) for name in names], self.chosen.classifier
        fast = classifier.run_with(Execution(tuned=True, low_precision=True, inference_only=True))
        print_header("Batch", "Bare, ms an image", *(f"{n} over bare, and tuned" for n in names))
        for size in self.arguments.batches:
            batches = self.images[: max(size, len(self.images) // 32)].split(size)
            cut = [part for batch in batches for part in batch.split(classifier.batch_size)]
            works = [each(runner, batches) for runner in (self.chosen.bare, *guards)]
            quick, bare, *guarded = self.in_turn(each(fast, cut), *works)
            ratios = (f"{took / bare:.2f}x, {took / quick:.2f}x" for took in guarded)
            print_row(size, f"{1000 * bare / sum(map(len, batches)):.2f}", *ratios)

    def command(self) -> None:
        guard, files = self.served, self.files
        pixels = torch.cat(list(self.chosen.classifier.images(single_source(files, None))))
        tensors, scanned = self.in_turn(partial(guard, pixels), lambda: list(guard.scan(files)))
        start, whole = self.scan_seconds(files[0]), self.scan_seconds(*files)
        helped = min(seconds(partial(run, "-m", "meetsafe", "--help")) for _ in range(5))
        print_header(
            "--help", "Starting scan", f"guard.scan of {len(files)} JPEGs", "scan, started"
        )
        shares = (f"{tensors / took:.0%} of tensors' speed" for took in (scanned, whole - start))
        print_row(f"{helped:.2f} s", f"{start:.1f} s", *shares)

    def containers(self) -> dict[str, Path]:
        """The same images in each kind of container."""
        for folder in (loose := self.folder / "loose", animated := self.folder / "animated"):
            folder.mkdir()
        for file in self.files:
            shutil.copy(file, loose)
        for start in range(0, len(self.files), FRAMES):
            first, *others = map(Image.open, self.files[start : start + FRAMES])
            first.save(animated / f"{start}.webp", save_all=True, append_images=others)
        table = pyarrow.table({"image": [file.read_bytes() for file in self.files]})
        pyarrow.parquet.write_table(table, parquet := self.folder / "images.parquet")
        archives = {
            kind: Path(shutil.make_archive(loose, kind, loose)) for kind in ("zip", "tar", "gztar")
        }
        return {"folder": loose, **archives, "parquet": parquet, "animated WebP": animated}

    def inputs(self) -> None:
        containers, guard = self.containers(), self.served
        times = self.in_turn(*(lambda p=path: list(guard.scan(p)) for path in containers.values()))
        print_header(f"{len(self.files):,} images", "Images a second", "`scan`, in seconds")
        for (kind, path), took in zip(containers.items(), times, strict=True):
            print_row(kind, f"{len(self.files) / took:.0f}", f"{self.scan_seconds(path):.1f}")

    def models(self) -> None:
        bare, example = self.chosen.bare.eval(), self.images[:2]
        onnx, script = self.folder / "model.onnx", self.folder / "model.pt"
        torch.onnx.export(bare, example, onnx, dynamic_shapes=[{0: "batch"}], verbose=False)
        torch.jit.trace(bare, example).save(script)
        kinds = {"module": self.arguments.model, "ONNX": str(onnx), "TorchScript": str(script)}
        print_header("Model", "`fit`, in seconds", "Images a second", "`scan` of one, in seconds")
        for kind, model in kinds.items():
            began = time.perf_counter()
            guard = meetsafe.fit(model, self.chosen.fitting, backbone=None, verbose=False)
            fitting = time.perf_counter() - began
            guard.save(path := self.folder / kind)
            (took,) = self.in_turn(partial(guard, self.images))
            scan = self.scan_seconds(self.files[0], guard=path, model=model)
            speed = len(self.images) / took
            print_row(kind, f"{fitting:.1f}", f"{speed:.0f}", f"{scan:.1f}")

    def service(self) -> None:
        requests = [(post(upload("x", file.read_bytes())), False) for file in self.files]
        guard, model = self.guard_file, self.arguments.model

        def ask(port: int, count: int | None = None) -> None:
            assert {status for status, _ in send_all(port, requests[:count])} == {200}

        with (
            serving("-m", "meetsafe", "serve", guard, "--model", model, "--port=0") as ours,
            serving(HERE / "plain_service.py", guard, model) as plain,
        ):
            ask(ours, 32), ask(plain, 32)
            works = (
                lambda: list(self.served.scan(self.files)),
                partial(ask, plain),
                partial(ask, ours),
            )
            times = self.in_turn(*works)
        print_header("Images a second: the library", "A plain route", "serve")
        print_row(*(f"{len(requests) / took:.1f}" for took in times))

    def onnx(self) -> None:
        print_header("ONNX", f"Flags that differ of {len(self.images)}", "Scores by", "Speed")
        batches = self.images.split(self.chosen.classifier.batch_size)
        for name in self.arguments.detectors + ["sentinel"] * bool(self.arguments.sentinel):
            meetsafe.export(guard := self.guard(name), path := self.folder / "guard.onnx")
            session, start = onnxruntime.InferenceSession(path), time.perf_counter()
            parts = [session.run(["flagged", "score"], {"images": b.numpy()}) for b in batches]
            middle, verdict, end = time.perf_counter(), guard(self.images), time.perf_counter()
            flagged, score = (
                torch.cat(list(map(torch.tensor, c))) for c in zip(*parts, strict=True)
            )
            differing, gap = (flagged != verdict.flagged).sum(), (score - verdict.score).abs().max()
            print_row(
                name, int(differing), f"{gap:.1g}", f"{(end - middle) / (middle - start):.2f}x"
            )

    def peers(self) -> None:
        given = self.arguments
        scripts = {name: [given.model, given.images, f"--fit={given.fit}"] for name in PEERS}
        scripts |= {"train_speed": [given.data_dir]} if given.data_dir else {}
        for script, words in scripts.items():
            subprocess.run([sys.executable, HERE / f"{script}.py", *words], check=True)


if __name__ == "__main__":
    parts = ["fit", "library", "command", "inputs", "models", "service", "onnx", "peers"]
    command = parser(__doc__)
    command.add_argument("--only", nargs="+", choices=parts, default=parts)
    command.add_argument("--count", type=int, default=1000, help="images a round")
    command.add_argument("--batches", type=int, nargs="+", default=[1, 256])
    command.add_argument(
        "--detectors",
        nargs="+",
        default=["default", "meetsafe"],
        help="`plain` is `default` with no backbone",
    )
    command.add_argument(
        "--sentinel", help="a checkpoint, which the command and the service then use too"
    )
    command.add_argument("--data-dir", help="with CIFAR-10, to time training too")
    command.add_argument("--seconds", type=float, default=10, help="for each comparison's rounds")
    arguments = command.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        timings = Timings(setting(arguments), arguments, Path(temporary))
        for part in sorted(arguments.only, key=parts.index):
            getattr(timings, part)()

"""The share of foolbox's attacks caught at a 10% alarm rate, and false alarms at three rates."""

import hashlib
from pathlib import Path

import torch
from foolbox_attacks import PeerAttack
from safetensors.torch import load_file, save_file
from scipy.stats import betabinom
from settings import Setting, parser, print_header, print_row, setting

import meetsafe
from meetsafe.guard.core import judge_of
from meetsafe.models.classifier.identity import fingerprint
from meetsafe.ops.conformal import alarm_ranks

RATES = (0.01, 0.05, 0.1)
DEEPFOOL = PeerAttack("DeepFool", "DeepFool", stretch=True)
DDN, STRETCHED_DDN = PeerAttack("DDN", "DDN"), PeerAttack("DDN, stretched", "DDN", stretch=True)


def linf(peer: str, levels: int) -> PeerAttack:
    return PeerAttack(f"{peer} {levels}/255", peer, levels / 255)


SUITES = {
    "cifar": [
        *(linf("FGSM", 6), linf("PGD", 8), linf("PGD", 2), PeerAttack("PGD l2 0.5", "PGD l2", 0.5)),
        *(DEEPFOOL, DDN, STRETCHED_DDN),
    ],
    # At 224 pixels DDN's change is far under a grey level, and rounding alone erases it.
    "photos": [linf("FGSM", 4), linf("PGD", 4), linf("PGD", 1), STRETCHED_DDN],
    "grey": [
        *(PeerAttack("FGSM 0.1", "FGSM", 0.1), PeerAttack("PGD 0.1", "PGD", 0.1)),
        *(DEEPFOOL, DDN, STRETCHED_DDN),
    ],
}


def attacked(chosen: Setting, attack: PeerAttack, wanted: int, cache: Path) -> torch.Tensor:
    key = hashlib.sha256(f"{fingerprint(chosen.bare)} {attack} {wanted}".encode())
    key.update(chosen.images.numpy().data)
    path = cache / f"{key.hexdigest()[:16]}.safetensors"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        images = attack.successes(chosen.bare, chosen.images, chosen.labels, wanted)
        save_file({"images": images.contiguous()}, path)
    return load_file(path)["images"]


def false_alarms(p_values: torch.Tensor, rate: float, held_out: int) -> str:
    """The rate seen, and the 95% range that calibration and test sizes allow."""
    ranks, count = alarm_ranks(rate, held_out), len(p_values)
    low, high = betabinom(count, ranks, held_out + 1 - ranks).interval(0.95)
    return f"{(p_values <= rate).double().mean():.1%} ({low / count:.1%} to {high / count:.1%})"


if __name__ == "__main__":
    command = parser(__doc__)
    command.add_argument("--suite", choices=SUITES, help="without one, only false alarms")
    command.add_argument("--count", type=int, default=300, help="successes wanted an attack")
    command.add_argument("--detectors", nargs="+", default=["default", "meetsafe", "bayes"])
    command.add_argument("--sentinel", help="a model name, to give every detector")
    command.add_argument("--cache", type=Path, default=Path(".benchmark-cache"))
    arguments = command.parse_args()
    chosen = setting(arguments)
    sets = {
        attack.title: attacked(chosen, attack, arguments.count, arguments.cache)
        for attack in SUITES.get(arguments.suite, [])
    }
    guards = {
        name: meetsafe.fit(
            chosen.classifier.model,
            chosen.fitting,
            0.1,
            detector=name,
            sentinel=arguments.sentinel,
            verbose=False,
        )
        for name in arguments.detectors
    }
    print_header("Caught", *(f"{title} ({len(images)})" for title, images in sets.items()))
    for name, guard in guards.items():
        print_row(
            name, *(f"{guard(images).flagged.double().mean():.1%}" for images in sets.values())
        )
    print_header(f"False alarms ({len(chosen.images)})", *(f"At {rate:.0%}" for rate in RATES))
    for name, guard in guards.items():
        p_values, held_out = (
            guard(chosen.images).p_value,
            len(judge_of(guard).scorer.calibration.scores),
        )
        print_row(name, *(false_alarms(p_values, rate, held_out) for rate in RATES))

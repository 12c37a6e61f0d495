"""Our attacks beside foolbox's and torchattacks', at the same settings, in float mode.

torchattacks pins an old `requests`: install it with `pip install --no-deps torchattacks`.
"""

import time
from functools import partial

import foolbox
import torch
import torchattacks
from foolbox import attacks as fb
from settings import parser, print_header, print_row, setting
from torch.nn import functional as F

import meetsafe
from meetsafe.models.classifier import tuning

EPS, PGD_STEPS, PGD_STRIDE = 8 / 255, 40, 1 / 16
CW_STEPS, CW_ROUNDS, CW_WEIGHT = 100, 3, 0.1


def contests(model):
    """For each attack: our options, and each peer as a function of images and labels."""
    target = foolbox.PyTorchModel(model, (0, 1), "cpu")

    def from_foolbox(attack, eps=None):
        return lambda images, labels: attack(target, images, labels, epsilons=eps)[1]

    carlini_wagner = partial(fb.L2CarliniWagnerAttack, steps=CW_STEPS)
    return {
        "PGD": (
            {"method": "pgd", "eps": EPS, "steps": PGD_STEPS, "step_size": PGD_STRIDE},
            {
                "foolbox": from_foolbox(fb.LinfPGD(steps=PGD_STEPS, rel_stepsize=PGD_STRIDE), EPS),
                "torchattacks": torchattacks.PGD(model, EPS, EPS * PGD_STRIDE, PGD_STEPS),
            },
        ),
        "DeepFool": (
            {"method": "deepfool"},
            {
                "foolbox": from_foolbox(fb.L2DeepFoolAttack()),
                "torchattacks": torchattacks.DeepFool(model),
            },
        ),
        "DDN": ({"method": "ddn"}, {"foolbox": from_foolbox(fb.DDNAttack())}),
        "C&W": (
            {"method": "cw", "steps": CW_STEPS, "rounds": CW_ROUNDS, "weight": CW_WEIGHT},
            {"foolbox": from_foolbox(carlini_wagner(CW_ROUNDS, initial_const=CW_WEIGHT))},
        ),
        # torchattacks has no search for the weight.
        "C&W, one weight": (
            {"method": "cw", "steps": CW_STEPS, "rounds": 1, "weight": 1.0},
            {
                "foolbox": from_foolbox(carlini_wagner(1, initial_const=1.0)),
                "torchattacks": torchattacks.CW(model, c=1, steps=CW_STEPS),
            },
        ),
    }


def measured(attack, model, images, labels):
    start = time.perf_counter()
    found = attack(images, labels).detach()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        logits, saved = model(found), model((found * 255).round() / 255)
    fooled = logits.argmax(1) != labels
    norms = (found - images).flatten(1).norm(dim=1).masked_fill(~fooled, torch.inf)
    return seconds, (
        f"{fooled.double().mean():.1%}",
        f"{(saved.argmax(1) != labels).double().mean():.1%}",
        f"{norms.median():.4f}",
        f"{F.cross_entropy(logits, labels, reduction='none').median():.2f}",
    )


if __name__ == "__main__":
    command = parser(__doc__)
    command.add_argument("--count", type=int, default=128)
    command.add_argument("--attacks", nargs="+")
    command.add_argument("--no-peers", nargs="*", default=[], help="peers to leave out")
    command.add_argument("--no-bfloat16", action="store_true", help="as if the processor had none")
    arguments = command.parse_args()
    if arguments.no_bfloat16:
        tuning.has_bfloat16 = lambda device: False
    chosen = setting(arguments)
    model, (images, labels) = chosen.bare.eval(), chosen.correct(arguments.count)

    def ours(options, images, labels):
        return meetsafe.attack(chosen.classifier.model, images, labels, **options).images

    for warm_up in (partial(ours, {"eps": EPS, "steps": 2}), torchattacks.PGD(model, steps=2)):
        warm_up(images, labels)
    headings = "Success", "Once saved", "Median l2", "Median loss"
    print_header("Attack", "Tool", "Seconds", "Speed", *headings)
    for title, (options, peers) in contests(model).items():
        if arguments.attacks and title not in arguments.attacks:
            continue
        peers = {tool: peer for tool, peer in peers.items() if tool not in arguments.no_peers}
        tools = peers | {
            "MeetSafe, float": partial(ours, options | {"quantise": False}),
            "MeetSafe, 8-bit": partial(ours, options),
        }
        results = {tool: measured(run, model, images, labels) for tool, run in tools.items()}
        fastest = min(results[tool][0] for tool in peers)
        for tool, (seconds, quality) in results.items():
            print_row(title, tool, f"{seconds:.2f}", f"{fastest / seconds:.2f}x", *quality)

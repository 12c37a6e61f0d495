"""How often `adaptive` gets a wrong label past each detector, at a 10% alarm rate."""

import time

from settings import parser, print_header, print_row, setting

import meetsafe
from meetsafe.ops.rates import describe, rate

if __name__ == "__main__":
    command = parser(__doc__)
    command.add_argument("--count", type=int, default=200)
    command.add_argument("--budgets", nargs="+", default=["linf:8/255", "l2:1.25"])
    command.add_argument("--detectors", nargs="+", default=["default", "meetsafe", "squeezing"])
    command.add_argument("--key-known", action="store_true", help="for a detector with a key")
    arguments = command.parse_args()
    chosen = setting(arguments)
    images, labels = chosen.correct(arguments.count)
    print_header("Detector", "Budget", "Evasion", "Seconds")
    for name in arguments.detectors:
        guard = meetsafe.fit(
            chosen.classifier.model, chosen.fitting, 0.1, detector=name, verbose=False
        )
        for norm, eps in (budget.split(":") for budget in arguments.budgets):
            start = time.perf_counter()
            result = meetsafe.attack(
                guard, images, labels, "adaptive", norm=norm, eps=eps, key_known=arguments.key_known
            )
            seconds = time.perf_counter() - start
            print_row(name, result.budget, describe(rate(result.success)), f"{seconds:.0f}")

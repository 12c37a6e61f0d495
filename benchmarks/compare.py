"""Time `meetsafe.compare` beside a separate fit and audit of each detector.

    python benchmarks/compare.py MODEL CLEAN TEST --eps 8/255

Both sides get the same images, budget and effort, and attack the same number of images.
The table also shows whether the comparison's informed attacker evades as often as the audit's.
With `--audited`, only those detectors are fitted and audited, and the total is extrapolated.
"""

import argparse
import time

import meetsafe
from meetsafe.extend import DETECTORS


def timed(work, *arguments, **options):
    """Return the result, and the seconds that it took on the clock and on all processors."""
    clock, processors = time.perf_counter(), time.process_time()
    result = work(*arguments, **options)
    return result, time.perf_counter() - clock, time.process_time() - processors


def main(model, clean, test, detectors, audited, **options):
    def separately(name):
        guard = meetsafe.fit(model, clean, detector=name, verbose=False)
        return meetsafe.audit(guard, test, **options)

    table, *together = timed(meetsafe.compare, model, clean, test, detectors=detectors, **options)
    print(f"{table}\n\ncompare: {together[0]:.0f} s, and {together[1]:.0f} s of CPU\n", flush=True)
    informed, times = {row["detector"]: row["evaded_informed"] for row in table.rows()}, []
    print("| Detector | Fit and audit, s | Of CPU | Evasion in the audit | In the comparison |")
    print("|---|---|---|---|---|")
    for name in audited or detectors:
        report, clock, processors = timed(separately, name)
        times.append((clock, processors))
        ours = "failed" if informed[name] is None else f"{informed[name]:.1%}"
        print(
            f"| {name} | {clock:.0f} | {processors:.0f} | {report.evasion:.1%} | {ours} |",
            flush=True,
        )
    for place, kind in enumerate(["On the clock", "Of CPU"]):
        total = sum(each[place] for each in times) * len(detectors) / len(times)
        note = f" (extrapolated from {len(times)})" * (len(times) < len(detectors))
        print(f"{kind}: {together[place]:.0f} s against {total:.0f} s{note}, or", end=" ")
        print(f"{together[place] / total:.2f} of the time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("model", "clean", "test"):
        parser.add_argument(argument)
    parser.add_argument("--eps", default="8/255")
    parser.add_argument("--effort", default="default")
    parser.add_argument("--count", type=int, default=80)
    parser.add_argument("--detectors", nargs="+", default=list(DETECTORS))
    parser.add_argument("--audited", nargs="+")
    main(**vars(parser.parse_args()))

"""Seconds of a default `fit_family`, extrapolated from its first updates.

Run it as a file with another release on PYTHONPATH to time that release.
"""

import inspect
import sys
import time

import numpy as np

from tf_energy import rbm

SEQUENCES, UPDATES, MARKS = 3000, 200, 3


def main() -> None:
    sites, marks = int(sys.argv[1]), []
    rng = np.random.default_rng(0)
    profiles = rng.dirichlet(np.full(21, 0.3), sites)
    codes = np.transpose([rng.choice(21, SEQUENCES, p=profile) for profile in profiles])
    start = time.perf_counter()
    rbm.fit_family(
        rbm.Alignment(codes, "protein"),
        iters=MARKS * UPDATES,
        callback=lambda **_: marks.append(time.perf_counter() - start),
        callback_every=UPDATES,
        seed=0,
        progress=False,
    )
    each = (marks[-1] - marks[0]) / ((MARKS - 1) * UPDATES)
    iters = inspect.signature(rbm.fit_family).parameters["iters"].default
    setup = marks[0] - UPDATES * each
    print(
        f"{sites} sites: {setup:.1f} s + {iters:,} x {1000 * each:.1f} ms = "
        f"{setup + iters * each:.0f} s"
    )


if __name__ == "__main__":
    main()

"""Potts-dReLU models of three sequence families, all with the defaults of `rbm.fit_family`."""

import argparse
import functools
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import peak_bytes, seconds
from tf_energy import rbm

FAMILIES = {"Kunitz": "kunitz_PF00014", "WW": "ww_PF00397", "RNA": "rna_RF00379"}
SAMPLES = 5000


def frobenius_with_apc(couplings: np.ndarray) -> np.ndarray:
    """The usual score of DCA, in which all letters but the gap count equally."""
    blocks = couplings[:, 1:, :, 1:]
    blocks = blocks - blocks.mean(1, keepdims=True)
    norms = np.sqrt(np.square(blocks - blocks.mean(3, keepdims=True)).sum((1, 3)))
    np.fill_diagonal(norms, 0)
    return norms - np.outer(norms.sum(0), norms.sum(0)) / norms.sum() * len(norms) / (
        len(norms) - 1
    )


def mean_field_couplings(alignment: rbm.Alignment) -> np.ndarray:
    """Minus the inverse covariance, with half of the weight on pseudocounts."""
    sites, colors, weights = alignment.length, len(alignment.alphabet), alignment.weights()
    rows = alignment.one_hot(float).reshape(len(alignment), -1)
    singles = (alignment.frequencies() + 1 / colors) / 2
    pairs = ((rows.T * weights) @ rows / weights.sum() + 1 / colors**2) / 2
    pairs = pairs.reshape(sites, colors, sites, colors)
    for site in range(sites):
        pairs[site, :, site] = np.diag(singles[site])
    covariance = (pairs - np.multiply.outer(singles, singles))[:, 1:, :, 1:]
    inverse = np.linalg.inv(covariance.reshape(sites * (colors - 1), -1)).reshape(covariance.shape)
    return -np.pad(inverse, [(0, 0), (1, 0), (0, 0), (1, 0)])


def contacts(model: rbm.RBM, training: rbm.Alignment, folder: Path) -> dict[str, str]:
    pairs = np.loadtxt(folder / "kunitz_contacts.tsv", int, skiprows=1)
    touching = np.zeros((training.length, training.length), bool)
    touching[pairs[:, 0], pairs[:, 1]] = True
    methods = {
        "contact_scores": rbm.contact_scores(model, training),
        "plain Frobenius norm": frobenius_with_apc(rbm.effective_couplings(model, training)),
        "mean-field DCA": frobenius_with_apc(mean_field_couplings(training)),
    }
    figures = {}
    for name, scores in methods.items():
        best = rbm.top_contacts(scores, 106)
        hits = touching[best["i"], best["j"]]
        figures[f"precision, top 53 / 106: {name}"] = f"{hits[:53].mean():.3f} / {hits.mean():.3f}"
    return figures


def likelihood(
    model: rbm.RBM, training: rbm.Alignment, held_out: rbm.Alignment, seed: int
) -> dict[str, str]:
    start = time.perf_counter()
    weights = held_out.weights()
    result = rbm.evidence(model, held_out, weights, seed=seed, progress=False)
    assert result.forward and result.reverse
    profile = np.log(training.frequencies(pseudocount=len(training.alphabet) / 2))
    independent = profile[np.arange(training.length), held_out.codes].sum(1)
    figures = {
        f"log Z, {name} AIS": f"{each.log_partition:.2f} ± {each.standard_error:.2f}"
        for name, each in (("forward", result.forward), ("reverse", result.reverse))
    }
    verdict = "reliable" if result.reliable else "NOT RELIABLE"
    figures["evidence"] = f"{verdict}, {result.nbetas:,} betas, {time.perf_counter() - start:.0f} s"
    far = held_out.nearest_identity(training) < 0.8
    for name, chosen in (("held-out", far | True), ("far held-out", far)):
        fits = (
            np.average(each[chosen], weights=weights[chosen])
            for each in (result.log_likelihoods, independent)
        )
        figures[f"{name} sequences"] = f"{chosen.sum():,}"
        figures[f"{name} log-likelihood: RBM / independent"] = "{:.1f} / {:.1f}".format(*fits)
    return figures


def generation(
    model: rbm.RBM, training: rbm.Alignment, held_out: rbm.Alignment, seed: int
) -> dict[str, str]:
    start = time.perf_counter()
    generated = rbm.sample_sequences(model, training, SAMPLES, seed=seed, progress=False)
    figures = {f"sampling {SAMPLES:,} sequences": f"{time.perf_counter() - start:.0f} s"}
    fit = rbm.compare_statistics(training, generated)
    noise = rbm.compare_statistics(held_out, training, None, training.weights()).two_site
    unseen = rbm.compare_statistics(held_out, generated).two_site
    identities = (np.median(each.nearest_identity(training)) for each in (generated, held_out))
    return figures | {
        "frequencies, generated and training: r": f"{fit.one_site.correlation:.3f}",
        "pairs, generated and training: r (slope)": (
            f"{fit.two_site.correlation:.3f} ({fit.two_site.slope:.2f})"
        ),
        "pairs, generated and held-out: r": f"{unseen.correlation:.3f}",
        "pairs, training and held-out: r": f"{noise.correlation:.3f}",
        "median identity to training: generated / held-out": "{:.2f} / {:.2f}".format(*identities),
    }


def family(folder: Path, name: str, seed: int, only_contacts: bool) -> dict[str, str]:
    alignment = rbm.read_alignment(folder / f"{FAMILIES[name]}.fasta.gz")
    training, held_out = alignment.split(0.1, seed=0)
    start = time.perf_counter()
    model = rbm.fit_family(training, seed=seed, progress=False)
    figures = {
        "training sequences (effective) x sites": (
            f"{len(training):,} ({training.weights().sum():,.0f}) x {training.length}"
        ),
        "training, with weights and compilation": f"{time.perf_counter() - start:.0f} s",
    }
    if name == "Kunitz":
        figures |= contacts(model, training, folder)
    if not only_contacts:
        figures |= likelihood(model, training, held_out, seed)
        figures |= generation(model, training, held_out, seed)
    return figures


def weights_at_scale() -> None:
    rng = np.random.default_rng(0)
    for count, sites in ((10_000, 53), (100_000, 53), (100_000, 300)):
        alignment = rbm.Alignment(rng.integers(0, 21, (count, sites), np.uint8), "protein")
        took, peak = (
            seconds(functools.partial(alignment.weights, progress=False)),
            peak_bytes() / 1e9,
        )
        print(
            f"Weights of {count:,} x {sites}: {took:.1f} s, peak so far {peak:.2f} GB", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds alignments/")
    parser.add_argument("--families", nargs="*", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--seed", type=int, default=0, help="of training; the split is fixed")
    parser.add_argument("--only-contacts", action="store_true")
    parser.add_argument("--weights", action="store_true", help="first time large alignments")
    options = parser.parse_args()
    if options.weights:
        weights_at_scale()
    for name in options.families:
        figures = family(options.data / "alignments", name, options.seed, options.only_contacts)
        print(f"\n| | {name} |\n|---|---|")
        print("\n".join(f"| {row} | {value} |" for row, value in figures.items()), flush=True)


if __name__ == "__main__":
    main()

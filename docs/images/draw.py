"""Draws the manual's pictures from generated data: `python docs/images/draw.py [NAME ...]`.

The picture of the report is a screenshot, which needs `chromium` on the PATH.
"""

import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image
from scipy import special

from tf_energy import lattice, rbm

RULES = {"debt to income": "increasing", "credit score": "decreasing", "savings": "decreasing"}


def loans(rows: int, seed: int = 0) -> tuple[pd.DataFrame, np.ndarray]:
    """Applicants, and whether each repaid.

    As in real books, the few who were lent money despite a high debt or a low score were picked
    for merits that no column shows, so the data has dips that a lender would not want learned.
    """
    rng = np.random.default_rng(seed)
    debt, score = rng.beta(2.2, 3, rows), np.clip(rng.normal(670, 85, rows), 450, 850).round()
    savings = rng.lognormal(8, 1.2, rows).round(-1)
    housing = rng.choice(["owns", "mortgage", "rents"], rows, p=[0.2, 0.45, 0.35])
    risk = 2.8 * special.expit(11 * (debt - 0.45)) - 2.4 * special.expit((score - 640) / 45)
    risk -= 1.5 * np.exp(-(((debt - 0.7) / 0.07) ** 2)) + np.exp(-(((score - 545) / 28) ** 2))
    risk += 0.5 * (housing == "rents") - 0.3 * np.log(savings / 3000) - 1.2
    table = pd.DataFrame(dict(zip(RULES, (debt, score, savings), strict=True)))
    table["housing"] = housing
    table.loc[rng.random(rows) < 0.06, "savings"] = np.nan
    return table, np.where(rng.random(rows) < special.expit(risk), "unpaid", "paid")


def calibrator() -> Figure:
    """Two learned curves, beside those of the same fit without rules."""
    table, labels = loans(20_000)
    ruled, free = (
        lattice.LatticeClassifier(rules, interactions="none", random_state=0).fit(table, labels)
        for rules in (RULES, None)
    )
    names = list(RULES)[:2]
    figure = lattice.plots.plot_shapes(ruled, table, names)
    for axes, name in zip(figure.axes, names, strict=True):
        curve = lattice.explain.partial_dependence(free, table, name)
        lines = axes.lines[-1], *axes.plot(curve, "--", color="#D55E00", linewidth=1.2, zorder=1.9)
    labels = ["learned with the rule", "learned without it"]
    figure.legend(lines, labels, loc="outside upper center", ncols=2, frameon=False)
    figure.set_size_inches(8, 3.3)
    return figure


def lattice_() -> Figure:
    """The vertices of a trained lattice on two features."""
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    area, location = rng.uniform(30, 200, 4000), rng.uniform(0, 10, 4000)
    table = {"floor area": area, "location score": location}
    price = 60 + area * (1 + 0.03 * location**2) + rng.normal(0, 20, 4000)
    features = [
        lattice.configs.FeatureConfig(name, lattice_size=3, monotonicity="increasing")
        for name in table
    ]
    config = lattice.configs.CalibratedLatticeConfig(features)
    model = lattice.premade.from_data(config, table, price)
    model.compile(keras.optimizers.Adam(0.01), "mse")
    model.fit(table, price, batch_size=128, epochs=20, verbose=0)
    return lattice.plots.plot_lattice(model)


def fan() -> Figure:
    """Delivery times, whose spread grows with the distance."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"distance (km)": rng.gamma(4, 2.5, 6000).clip(max=25)})
    table["stops"] = rng.integers(0, 4, 6000)
    travel = 9 * np.sqrt(table["distance (km)"]) * rng.lognormal(0, 0.3, 6000)
    rules = dict.fromkeys(table, "increasing")
    model = lattice.LatticeQuantileRegressor(rules, interactions="pairs", random_state=0)
    model.fit(table, 5 + 2 * table["stops"] + travel)
    figure = lattice.plots.plot_fan(model, table, "distance (km)")
    figure.axes[0].set_ylabel("delivery time (minutes)")
    return figure


def report() -> Image.Image:
    """The top of a report, above its curves."""
    model = lattice.LatticeClassifier(RULES, interactions="pairs", random_state=0)
    model.fit(*loans(20_000))
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "report.html")
        lattice.report(model, *loans(5000, seed=1), page, title="Loan default model")
        command = ["chromium", "--headless", "--disable-gpu", "--hide-scrollbars", "--no-first-run"]
        command += ["--disable-background-networking", "--disable-component-update"]
        command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
        command += [f"--user-data-dir={folder}/profile", f"--screenshot={folder}/page.png"]
        command += ["--window-size=1000,4000", page.as_uri()]
        subprocess.run(command, check=True, capture_output=True)
        pixels = np.asarray(Image.open(Path(folder, "page.png")).convert("RGB"))
    return Image.fromarray(np.concatenate([pixels[:590], pixels[2500:2890]]))


def contacts() -> Figure:
    """Predicted and true contacts of a simulated protein family."""
    family = rbm.simulate_family(600, sites=40, contacts=30, strength=0.14, seed=0)
    scores = rbm.predict_contacts(family.alignment)
    return rbm.plots.plot_contact_map(scores, family.contacts, count=30)


def save(picture: Figure | Image.Image, path: Path) -> None:
    """Writes a PNG with a small palette, which takes a third of the space."""
    if isinstance(picture, Figure):
        picture.savefig(buffer := io.BytesIO(), dpi=130)
        picture = Image.open(buffer).convert("RGB")
    picture.quantize(128, Image.Quantize.MAXCOVERAGE, kmeans=1).save(path, optimize=True)


if __name__ == "__main__":
    drawers = {d.__name__.strip("_"): d for d in (calibrator, lattice_, fan, report, contacts)}
    for name in sys.argv[1:] or drawers:
        save(drawers[name](), Path(__file__).with_name(f"{name}.png"))

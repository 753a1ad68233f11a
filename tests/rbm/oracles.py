"""The formulas again, by brute force in NumPy: sums for discrete units, quadrature otherwise."""

import itertools

import numpy as np
from scipy.special import logsumexp

from tf_energy import rbm

DISCRETE = [rbm.Binary, rbm.Spin, rbm.Potts, rbm.PottsGumbel]
CONTINUOUS = [rbm.Gaussian, rbm.ReLU, rbm.dReLU, rbm.pReLU, rbm.xReLU, rbm.nsReLU]
UNITS = DISCRETE + CONTINUOUS
KINDS = [rbm.RBM, rbm.CenteredRBM, rbm.StandardizedRBM]


def name(value):
    return getattr(value, "__name__", None)


def random_layer(unit, sites, rng, dtype="float64"):
    """Precisions have either sign, since only their size may matter."""
    shape = (*sites, 3) if issubclass(unit, rbm.Potts) else sites

    def draw(parameter):
        if parameter.startswith("gamma"):
            return rng.uniform(1, 2, shape) * rng.choice([-1, 1], shape)
        return rng.uniform(-0.6, 0.6, shape)

    return unit(**{parameter: draw(parameter) for parameter in unit.parameters}, dtype=dtype)


def random_model(visible, hidden, kind=rbm.RBM, sites=((3,), (2,)), seed=0, dtype="float64"):
    rng = np.random.default_rng(seed)
    layers = [random_layer(u, s, rng, dtype) for u, s in zip((visible, hidden), sites, strict=True)]
    # Two continuous layers need weak weights to be normalizable.
    size = 0.2 if visible in CONTINUOUS and hidden in CONTINUOUS else 0.8
    w = rng.uniform(-size, size, layers[0].shape + layers[1].shape)
    offsets = [rng.uniform(-0.5, 0.5, layer.shape) for layer in layers]
    scales = [rng.uniform(0.8, 1.6, layer.shape) for layer in layers]
    return kind(*layers, w, *[*offsets, *scales][: 2 * KINDS.index(kind)])


def values(module):
    return [np.array(leaf.numpy()) for leaf in module.leaves()]


def unchanged(module, before):
    return all(map(np.array_equal, values(module), before))


def potential(layer, x):
    """The energy of each unit."""
    p = {key: getattr(layer, key).numpy().astype(float) for key in layer.parameters}
    if isinstance(layer, rbm.Discrete):
        return -p["theta"] * x
    if isinstance(layer, rbm.Gaussian | rbm.ReLU):
        return abs(p["gamma"]) * x**2 / 2 - p["theta"] * x
    if isinstance(layer, rbm.dReLU):
        gamma = np.where(x >= 0, p["gamma_p"], p["gamma_n"])
        return abs(gamma) * x**2 / 2 - np.where(x >= 0, p["theta_p"], p["theta_n"]) * x
    side = np.where(x >= 0, 1, -1)
    lean = 1 + side * (p["eta"] if "eta" in p else p["xi"] / (1 + abs(p["xi"])))
    return abs(p.get("gamma", 1)) * x**2 / (2 * lean) - (p["theta"] + side * p["delta"] / lean) * x


def site_grid(layer, nodes=40):
    """The values of one site, and the log of the measure of each."""
    if isinstance(layer, rbm.Potts):
        return np.eye(layer.shape[-1]), np.zeros(layer.shape[-1])
    if isinstance(layer, rbm.Discrete):
        return np.array([-1.0 if isinstance(layer, rbm.Spin) else 0.0, 1.0]), np.zeros(2)
    x, weights = np.polynomial.legendre.leggauss(nodes)
    x, weights = 8 * (x + 1), np.log(8 * weights)
    if isinstance(layer, rbm.ReLU):
        return x, weights
    return np.concatenate([-x[::-1], x]), np.concatenate([weights[::-1], weights])


def grid(layer):
    """The states of a whole layer, and the log of the measure of each."""
    points, measure = site_grid(layer)
    indices = np.array(
        list(itertools.product(range(len(points)), repeat=int(np.prod(layer.site_shape))))
    )
    return points[indices].reshape(-1, *layer.shape), measure[indices].sum(1)


def conditional(layer, inputs, nodes=60):
    """For a row of sites: the values `(k, *shape)`, their probabilities, and each site's cgf."""
    points, measure = site_grid(layer, nodes)
    x = np.broadcast_to(points[:, None], (len(points), *layer.shape))
    exponent = inputs * x - potential(layer, x)
    exponent = exponent.reshape(len(x), layer.shape[0], -1).sum(-1) + measure[:, None]
    cgf = logsumexp(exponent, 0)
    return x, np.exp(exponent - cgf).reshape(*exponent.shape, *[1] * (x.ndim - 2)), cgf


def energy_table(model, v, h):
    """`E(v, h)` for every pair of rows."""

    def parts(layer, x, offset, scale):
        seen = (x - (0 if offset is None else offset.numpy())) / (
            1 if scale is None else scale.numpy()
        )
        return potential(layer, x).reshape(len(x), -1).sum(1), seen.reshape(len(x), -1)

    own_v, seen_v = parts(model.visible, v, model.offset_v, model.scale_v)
    own_h, seen_h = parts(model.hidden, h, model.offset_h, model.scale_h)
    w = model.w.numpy().reshape(seen_v.shape[1], -1)
    return own_v[:, None] + own_h - seen_v @ w @ seen_h.T


def free_energy(model, v):
    h, measure = grid(model.hidden)
    return -logsumexp(measure - energy_table(model, np.asarray(v, float), h), 1)


def visible_law(model, beta=1.0):
    """The visible states, their probabilities under `exp(-beta F)`, and that law's log Z."""
    v, measure = grid(model.visible)
    exponent = measure - beta * free_energy(model, v)
    return v, np.exp(exponent - logsumexp(exponent)), logsumexp(exponent)


def exact_samples(model, count, seed=0):
    v, p, _ = visible_law(model)
    return v[np.random.default_rng(seed).choice(len(v), count, p=p)]


def frequencies(samples, states):
    flat = np.asarray(samples).reshape(len(samples), 1, -1)
    return (flat == states.reshape(len(states), -1)).all(-1).sum(0)


def finite_differences(function, variable, step=1e-6):
    start = variable.numpy()
    gradient = np.zeros(start.shape)
    for index in np.ndindex(start.shape):
        for sign in (1, -1):
            moved = np.array(start)
            moved[index] += sign * step
            variable.assign(moved)
            gradient[index] += sign * float(function()) / (2 * step)
    variable.assign(start)
    return gradient

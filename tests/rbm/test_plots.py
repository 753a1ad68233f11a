import io

import numpy as np
import pytest

from tests.rbm import oracles
from tf_energy import rbm


def rendered(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return figure


def test_a_logo_stacks_letters_as_high_as_their_weights():
    w = np.zeros((4, 3, 2))
    w[2, :, 1] = 5 + np.array([2.0, 1.0, -3.0])
    model = rbm.RBM(rbm.Potts(shape=(4, 3)), rbm.Binary(shape=(2,)), w)
    axes = rendered(rbm.plots.plot_weight_logos(model, "-A$")).axes[0]
    boxes = np.array([path.get_extents().extents for path in axes.collections[0].get_paths()])
    assert axes.get_ylabel() == "unit 1"
    np.testing.assert_allclose(boxes[:, [0, 2]].mean(1), 2)
    np.testing.assert_allclose(boxes[:, [1, 3]], [[0, 1], [1, 3], [-3, 0]], atol=0.13)
    with pytest.raises(ValueError, match="`alphabet`"):
        rbm.plots.plot_weight_logos(model, "rna")


def test_weight_images_show_the_plain_weights():
    model = oracles.random_model(rbm.Binary, rbm.Binary, rbm.StandardizedRBM, ((6,), (5,)))
    figure = rendered(rbm.plots.plot_weight_images(model, (2, 3), [4, 0]))
    shown = figure.axes[0].images[0].get_array()
    np.testing.assert_allclose(shown, model.plain_weights().numpy()[:, 4].reshape(2, 3))
    with pytest.raises(ValueError, match="`shape`"):
        rbm.plots.plot_weight_images(model)


def test_a_contact_map_judges_the_best_pairs():
    scores = np.zeros((10, 10))
    scores[[0, 1, 2, 3], [9, 8, 7, 4]] = 3, 2, 1, 9
    figure = rendered(rbm.plots.plot_contact_map(scores + scores.T, [(9, 0), (2, 7), (0, 5)], 3))
    assert figure.axes[0].get_title() == "2 of the top 3 pairs are contacts"
    assert figure.axes[0].collections[2].get_offsets().tolist() == [[1, 8]]


def test_curves_keep_their_names_literal(eager):
    names, v = ["_cost in $ or \\frac$", "held out"], np.eye(3)
    history, model = rbm.History(dict.fromkeys(names, v), growth=2), rbm.BinaryRBM(3, 2)
    for iteration in range(1, 10):
        history(model=model, iteration=iteration, chains=None)
    axes = rendered(rbm.plots.plot_training(history)).axes[0]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == names
    np.testing.assert_allclose(axes.lines[0].get_xydata(), [[n, -np.log(2)] for n in (1, 2, 4, 8)])


def test_mutations_and_statistics():
    scores = np.array([[0, -1, -2], [1, 0, -3.0]])
    axes = rendered(rbm.plots.plot_mutations(scores, "A$C")).axes[0]
    assert axes.lines[0].get_xydata().tolist() == [[0, 0], [1, 1]]
    family = rbm.simulate_family(50, 8, 1, seed=0).alignment
    comparison = rbm.compare_statistics(family, family, np.ones(50))
    assert "r = 1.000" in rendered(rbm.plots.plot_statistics(comparison)).axes[1].get_title()

from functools import partial

import h5py
import keras
import numpy as np
import pytest

from tests.rbm import oracles
from tf_energy import rbm

pytestmark = pytest.mark.usefixtures("eager")

ROWS = ["AC-G", "UUGA", "-CGG"]
GAP_LAST = "ACGU-"
STATES = np.eye(5)[[[GAP_LAST.index(letter) for letter in row] for row in ROWS]]


@pytest.fixture
def unlabelled():
    rng = np.random.default_rng(0)
    visible, hidden = rbm.Potts(rng.normal(size=(4, 5))), rbm.dReLU(shape=(3,))
    return rbm.StandardizedRBM(visible, hidden, rng.normal(size=(4, 5, 3)), 0.2, 0.1, 0.5, 2.0)


@pytest.fixture
def model(unlabelled):
    unlabelled.set_alphabet(GAP_LAST, [21, 22, 25, 26])
    return unlabelled


@pytest.mark.parametrize(
    "call",
    [
        lambda model, v: model.free_energy(v),
        lambda model, v: model.energy(v, np.ones(3)),
        lambda model, v: model.mean_h_from_v(v),
        lambda model, v: model.total_var_h_from_v(v),
        lambda model, v: model.free_energy_gradient(v).w,
        lambda model, v: model.log_likelihood(v, 0.0),
        lambda model, v: model.log_pseudolikelihood(v, exact=True),
        lambda model, v: model.sample_v_from_v(v, seed=0),
        lambda model, v: rbm.mutation_scores(model, v),
        lambda model, v: rbm.sample_clamped(model, v, sites=[0], steps=1, seed=0),
        lambda model, v: rbm.standardize_from_data(model.copy(), v).offset_v,
    ],
)
def test_sequences_in_any_form_mean_their_letters(model, call):
    expected = call(model, STATES)
    as_dna = rbm.Alignment.from_sequences([row.replace("U", "T") for row in ROWS])
    for form in (rbm.Alignment.from_sequences(ROWS), as_dna, ROWS, np.char.lower(ROWS)):
        np.testing.assert_allclose(call(model, form), expected)


def test_one_string_has_no_batch_axis_and_must_fit(model):
    np.testing.assert_allclose(model.free_energy(ROWS[1]), oracles.free_energy(model, STATES)[1])
    assert model.free_energy(ROWS[1]).shape == ()
    protein = rbm.Alignment.from_sequences("ACTG", "protein")
    for wrong, message in (("ACG", "4 sites"), ("ACGE", "'E'"), (protein, "'T'")):
        with pytest.raises(ValueError, match=message):
            model.free_energy(wrong)


def test_analyses_do_not_depend_on_the_order_of_an_alignment(model):
    first, last = (rbm.Alignment.from_sequences(ROWS, letters) for letters in ("rna", GAP_LAST))
    for function in (rbm.contact_scores, rbm.effective_couplings, rbm.unit_importance):
        np.testing.assert_allclose(function(model, first), function(model, last))
    a, b = (rbm.sample_sequences(model, each, 5, steps=1, seed=0) for each in (first, last))
    assert a.sequences() == b.sequences() and (a.alphabet, b.alphabet) == ("-ACGU", GAP_LAST)
    assert first.nearest_identity(last).tolist() == [1, 1, 1]


def test_a_model_without_an_alphabet_must_be_told_the_order(unlabelled):
    for guessed in (ROWS, *(rbm.Alignment.from_sequences(ROWS, name) for name in (None, "rna"))):
        for call in (rbm.mutation_scores, rbm.pcd, rbm.RBM.free_energy):
            with pytest.raises(ValueError, match="set_alphabet"):
                call(unlabelled, guessed)
    spelled = rbm.Alignment.from_sequences(ROWS, GAP_LAST)[:2]
    np.testing.assert_allclose(unlabelled.free_energy(spelled), unlabelled.free_energy(STATES[:2]))


def test_training_takes_the_labels_of_its_alignment():
    alignment = rbm.Alignment.from_sequences(ROWS, names=["a/7-9", "b", "c"]).focus("a")
    for train in (rbm.initialize, partial(rbm.pcd, iters=0), partial(rbm.ptt, iters=0)):
        model = rbm.RBM(rbm.Potts(shape=(3, 5)), rbm.Binary(shape=(2,)))
        train(model, alignment)
        assert (model.alphabet, model.site_numbers.tolist()) == ("-ACGU", [7, 8, 9])


def test_labels_survive_conversions_and_files(model, tmp_path):
    rbm.save(model, tmp_path / "model.h5")
    config = keras.saving.serialize_keras_object(rbm.KerasLayer(model))
    for other in (
        rbm.center(model),
        rbm.potts_to_gumbel(model),
        model.mirror().mirror(),
        rbm.load(tmp_path / "model.h5"),
        keras.saving.deserialize_keras_object(config).to_rbm(),
    ):
        assert (other.alphabet, other.site_numbers.tolist()) == (GAP_LAST, [21, 22, 25, 26])
    with pytest.raises(ValueError, match="the stored 'ACGU-'"):
        rbm.load(tmp_path / "model.h5", alphabet="rna")

    with h5py.File(tmp_path / "model.h5", "a") as file:
        assert file["rbm_hdf5_file_format_version"][()] == b"1.0.0"
        del file["visible_alphabet"], file["visible_site_numbers"]
    assert rbm.load(tmp_path / "model.h5").alphabet is None
    told = rbm.load(tmp_path / "model.h5", alphabet=GAP_LAST)
    np.testing.assert_allclose(told.free_energy(ROWS), model.free_energy(STATES))


def test_a_stored_family_still_opens(request):
    model = rbm.load(request.path.parents[1] / "fixtures" / "family.h5")
    np.testing.assert_allclose(rbm.score_variants(model, "HH", ["H21P", "H24P"]), [1, 3])


def test_variants_are_differences_of_log_probability(model):
    mutants = ["CCGG", "CCG-", "ACGG", "ACUG", "ACGG"]
    states = rbm.Alignment.from_sequences(mutants, GAP_LAST).one_hot()
    energies = oracles.free_energy(model, states)
    names = ["A21C", "a21c, G26-", "WT", "G25T", "C22C"]
    whole = "U" * 20 + "ACAAGG" + "UU"
    for wild in ("ACGG", "ACAAGG", whole, rbm.Alignment.from_sequences("ACGG")):
        scores = rbm.score_variants(model, wild, names)
        np.testing.assert_allclose(scores, energies[2] - energies, atol=1e-9)
    assert rbm.score_variants(model, "ACGG", []).shape == (0,)


def test_variants_beyond_the_model_can_score_nan(model, caplog):
    names = ["A21*", "A21C", "A23C", "A21C:A99G", "A21X", "A21del", "A21_C22dup", "", np.nan]
    scores = rbm.score_variants(model, "ACGG", names, unscorable="nan")
    expected = [np.nan, *rbm.score_variants(model, "ACGG", "A21C"), *[np.nan] * 7]
    np.testing.assert_allclose(scores, expected)
    assert "8 of 9 variants" in caplog.text
    with pytest.raises(ValueError, match="has C at 22"):
        rbm.score_variants(model, "ACGG", ["A99G:U22A"], unscorable="nan")


def test_an_alignment_of_other_residues_is_refused_or_cut_to_the_models(model):
    row = rbm.Alignment.from_sequences("UACAAGGU").focus(first=20)
    expected = rbm.score_variants(model, "ACGG", "G25U")
    assert rbm.score_variants(model, row, "G25U") == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"residues, \[21, 22, 25, 26\]"):
        model.free_energy(row[:, :4])
    for compare in (rbm.compare_statistics, rbm.Alignment.nearest_identity):
        with pytest.raises(ValueError, match=r"residues \[20, 21, 22, 23\]; got \[21, "):
            compare(row[:, :4], row[:, 1:5])


DOMAIN = "LPAGWEMAKTSSGQRYFLNHIDQTTTWQDP"


@pytest.fixture
def profile():
    """A model of `DOMAIN` as residues 5 to 34."""
    fields = 3 * rbm.Alignment.from_sequences(DOMAIN).one_hot()[0]
    model = rbm.RBM(rbm.Potts(fields), rbm.Binary(shape=(1,)))
    model.set_alphabet("protein", np.arange(5, 35))
    return model


def test_a_protein_that_is_numbered_otherwise_is_refused(profile):
    protein = f"MSDV{DOMAIN}RKAMLSQ"
    for wild, name, message in (
        (f"HHHHHH{protein}", "D9A", "6 residues later"),
        (protein[1:], "W8A", "1 residues earlier"),
        (rbm.Alignment.from_sequences(protein).focus(first=2), "W10A", "1 residues later"),
    ):
        with pytest.raises(ValueError, match=message):
            rbm.score_variants(profile, wild, name)
    # The model's residues may hold a poorer copy of the domain than another part does.
    repeats = f"MSDV{DOMAIN[:18]}{'C' * 12}{'GS' * 20}{DOMAIN}"
    for wild in (protein, repeats):
        assert rbm.score_variants(profile, wild, "W9A") == pytest.approx(-3)


def test_names_that_count_from_elsewhere_are_told_their_offset(profile):
    names = [f"{letter}{number}C" for number, letter in enumerate(DOMAIN, 1)]
    with pytest.raises(ValueError, match=r"'W5C'.* change by \+4"):
        rbm.score_variants(profile, DOMAIN, names, unscorable="nan")
    with pytest.raises(ValueError, match=r"has L at 5, not W.*sets the numbers\.$"):
        rbm.score_variants(profile, DOMAIN, ["P6A", "W5A", "G8A", "W9A", "E10A"])


def test_one_sequence_is_no_family():
    query = rbm.Alignment.from_sequences(DOMAIN, names=["YAP1/173-202"])
    assert "YAP1" in query and "YAP1/173-202" in query and "YAP" not in query
    with pytest.raises(ValueError, match="two or more sequences"):
        rbm.fit_family(query)


def test_variants_may_have_hgvs_names():
    fields = np.random.default_rng(0).normal(size=(3, 21))
    model = rbm.RBM(rbm.Potts(fields), rbm.Binary(shape=(1,)))
    model.set_alphabet("protein", [24, 25, 26])
    gain = {new: fields[:, model.alphabet.index(new)] for new in "HAYQ"}
    single, other = gain["A"][0] - gain["H"][0], gain["Y"][2] - gain["Q"][2]
    names = ["p.His24Ala", "p.(H24A)", "p.[His24Ala;Gln26Tyr]", "p.Lys25=", "p.="]
    names += ["NP_1.2:p.His24Ala", "H24A_Q26Y;", "_wt"]
    scores = rbm.score_variants(model, "HKQ*", names)
    np.testing.assert_allclose(
        scores, [single, single, single + other, 0, 0, single, single + other, 0]
    )


@pytest.mark.parametrize("wild", ["ACG", "sp|P31016|DLG4_RAT"])
def test_a_wrong_wild_type_is_refused_as_such(model, wild):
    with pytest.raises(ValueError, match="`wild_type`"):
        rbm.score_variants(model, wild, ["A21C"])


def test_without_site_numbers_variants_count_the_wild_types_residues(unlabelled):
    unlabelled.set_alphabet(GAP_LAST)
    named = rbm.Alignment.from_sequences("A-CG", names=["x/10-12"])
    expected = rbm.mutation_scores(unlabelled, "A-CG")[2, 3]
    assert rbm.score_variants(unlabelled, "A-CG", "C2U") == pytest.approx(expected)
    assert rbm.score_variants(unlabelled, named, ["C11U"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("A21C:U22A", "has C at 22, not U"),
        ("A23C", "no residue 23"),
        ("A21C:C21G", "twice"),
        ("A21X", "'X' is not in the alphabet"),
        ("21C", "like 'H24A'"),
        ("p.A21C:p.C22G", "like 'H24A'"),
        ("", "like 'H24A'"),
    ],
)
def test_a_bad_variant_is_refused_by_name(model, name, message):
    with pytest.raises(ValueError, match=f"'{name}'.*{message}"):
        rbm.score_variants(model, "ACGG", ["A21C", name])


def test_batch_weights_has_one_weight_for_each_sequence():
    family = rbm.Alignment.from_sequences(["ACGU", "ACGA", "AC-A", "UCGA"])
    layer = rbm.initialize(rbm.Potts(shape=(4, 5)), family)
    assert layer.batch_weights(family).numpy().tolist() == [0.25] * 4


def test_residues_are_numbered_alike_in_every_block_of_rows():
    rows = ["MK-LE", "aaM-XLccccE", "-KVL-g"] * 400
    masks = [np.array([not letter.islower() for letter in row]) for row in rows]
    family = rbm.Alignment.from_sequences(rows, "protein", match_columns=masks)
    assert family.sequences() == ["MK-LE", "M--LE", "-KVL-"] * 400
    for row in (1, 511, 514, 1198):
        assert family.focus(row).site_numbers.tolist() == [3, 4, 5, 10]
    with pytest.raises(ValueError, match="`match_columns`"):
        rbm.Alignment.from_sequences(rows, match_columns=masks[::-1])

import gzip

import numpy as np
import pytest
from Bio.PDB import MMCIFIO, PDBParser
from Bio.SeqUtils import seq3
from sklearn.linear_model import LogisticRegression

from tf_energy import rbm
from tf_energy.rbm.sequences.potts import fit_couplings

CHAIN = "MKVLAWDECYHT"
# A hairpin: residue i faces residue 11 - i, 6 Å away, and their side chains are 4 Å apart.
PLACES = [(3.8 * min(i, 11 - i), 6.0 * (i > 5)) for i in range(12)]


def test_couplings_are_those_of_penalized_logistic_regressions():
    alignment = rbm.simulate_family(600, 8, 3, alphabet="rna", seed=0).alignment
    codes, weights = alignment.codes, np.random.default_rng(0).uniform(0.2, 1, 600)
    couplings = fit_couplings(codes, weights, 5, 0, 8.0)
    for site in (0, 7):
        rows, others = codes[:, site] > 0, np.arange(8) != site
        inputs = alignment.one_hot(float)[rows][:, others].reshape(-1, 35)
        peer = LogisticRegression(C=1 / 8, tol=1e-8).fit(inputs, codes[rows, site], weights[rows])
        expected = peer.coef_.reshape(-1, 7, 5)[..., 1:]
        actual = couplings[site][peer.classes_ - 1][:, others]
        np.testing.assert_allclose(actual, expected, atol=0.02)
        assert not couplings[site, :, site].any()


@pytest.mark.parametrize("alphabet", ["protein", "ACGU-", "HP"])
def test_planted_contacts_are_found_despite_runs_of_gaps(alphabet):
    family = rbm.simulate_family(1000, 30, 15, alphabet=alphabet, seed=1)
    codes, letters = family.alignment.codes.copy(), family.alignment.alphabet
    if "-" in letters:
        codes[:300, :8] = letters.index("-")
    scores = rbm.predict_contacts(rbm.Alignment(codes, letters), np.ones(1000))
    assert rbm.contact_precision(scores, family.contacts, 15)["precision"].iloc[-1] > 0.85
    assert (scores == scores.T).all()


def test_top_contacts_ranks_unsigned_counts():
    counts = np.array([[0, 0, 7], [0, 0, 3], [7, 3, 0]], np.uint8)
    assert rbm.top_contacts(counts, min_separation=1)["score"].tolist() == [7, 3, 0]


def test_top_contacts_gives_residue_numbers():
    best = rbm.top_contacts([[0, 1, 7], [1, 0, 3], [7, 3, 0]], 2, 1, site_numbers=[21, 22, 30])
    assert best[["residue_i", "residue_j"]].to_numpy().tolist() == [[21, 30], [22, 30]]


def test_tiny_and_constant_alignments(caplog):
    for rows in (["AC", "A-"], ["A-CDEFG", "A-CDEFH"]):
        assert np.isfinite(rbm.predict_contacts(rbm.Alignment.from_sequences(rows), [1, 1])).all()
    assert "2 effective sequences for 7 sites" in caplog.text
    for rows in (["ACD"], ["A", "C"], ["A" * 1200, "E" * 1200]):
        with pytest.raises(ValueError, match="`alignment`"):
            rbm.predict_contacts(rbm.Alignment.from_sequences(rows))


def pdb_text():
    """A short decoy chain, and the hairpin without its residue 3, with hydrogens and water."""
    atoms = [("ATOM", "CA", "GLY", "A", i, 4.0 * i, 50.0) for i in range(4)]
    for i, (letter, (x, y)) in enumerate(zip(CHAIN, PLACES, strict=True)):
        kind, residue = ("HETATM", "MSE") if letter == "M" else ("ATOM", seq3(letter).upper())
        heights = {"CA": y, "CB": y + (1 if y == 0 else -1), "HA": 3.0} if i != 3 else {}
        atoms += [(kind, name, residue, "B", 100 + i, x, at) for name, at in heights.items()]
    atoms.append(("HETATM", "O", "HOH", "B", 200, 0.0, 3.0))
    return "".join(
        f"{kind:6}{n:5}  {name:3} {residue} {chain}{number:4}    {x:8.3f}{y:8.3f}{0:8.3f}"
        f"  1.00  0.00{name[0]:>12}\n"
        for n, (kind, name, residue, chain, number, x, y) in enumerate(atoms, 1)
    )


@pytest.fixture
def pdb(tmp_path):
    (tmp_path / "fold.pdb").write_text(pdb_text())
    return tmp_path / "fold.pdb"


def test_contacts_of_a_structure_land_on_the_sites_of_the_sequence(pdb):
    writer, cif = MMCIFIO(), pdb.with_name("fold.cif")
    writer.set_structure(PDBParser(QUIET=True).get_structure("fold", pdb))
    writer.save(str(cif))
    pdb.with_name("zipped").write_bytes(gzip.compress(cif.read_bytes()))
    for path in (pdb, cif, pdb.with_name("zipped")):
        contacts = rbm.read_contacts(path, "--MKVLAWDE-CYHT", cutoff=4.5)
        far = contacts.pairs[np.diff(contacts.pairs)[:, 0] > 2].tolist()
        assert far == [[2, 14], [3, 13], [4, 12], [6, 9]]
        assert (contacts.chain, contacts.identity) == ("B", 1)
        assert np.isnan(contacts.distances.diagonal()).nonzero()[0].tolist() == [0, 1, 5, 10]
        assert contacts.distances[2, 14] == pytest.approx(4)


def test_precision_leaves_out_what_the_structure_lacks(pdb):
    contacts = rbm.read_contacts(pdb, CHAIN, cutoff=4.5, atoms="CB")
    scores = np.zeros((12, 12))
    scores[[3, 0, 0, 1], [8, 11, 6, 10]] = 4, 3, 2, 1
    table = rbm.contact_precision(scores, contacts, 3)
    assert table["precision"].tolist() == [1, 1 / 2, 2 / 3] and table.loc[2, "j"] == 6
    axes = rbm.plots.plot_precision({"_a$": scores}, contacts, 3).axes[0]
    assert axes.lines[0].get_xydata().tolist() == [[1, 1], [2, 1 / 2], [3, 2 / 3]]
    assert axes.get_legend().get_texts()[0].get_text() == "_a$"


def test_a_structure_that_does_not_suit_is_refused(pdb):
    for sequence, chain, message in (
        ("PPPPGNNPPQPP", None, "resembles"),
        (CHAIN, "A", "resembles"),
        (CHAIN, "C", "`chain`"),
        ("ACGUACGU", None, "no nucleic chain"),
    ):
        with pytest.raises(ValueError, match=message):
            rbm.read_contacts(pdb, sequence, chain)
    pdb.write_text("")
    with pytest.raises(ValueError, match=r"fold\.pdb"):
        rbm.read_contacts(pdb, CHAIN)

import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tf_energy import rbm

CLEAN = ">a first one\nMKV-LE\n>b.2\nMRVALE\n>c/3-8\n-KIA-E\n"
ROWS = ["MKV-LE", "MRVALE", "-KIA-E"]
STOCKHOLM = """# STOCKHOLM 1.0
#=GF ID toy
#=GF CC
#=GS a DE something

a      MKVgg.
b.2\tMRV...
#=GR b.2 SS HHH...
c/3-8  -KI.w.
#=GC RF xxx...

a      -LE
b.2    ALE
c/3-8  A-E
#=GC RF xxx
//
"""


@pytest.fixture
def read(tmp_path):
    def reader(content, name="family.fasta", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return rbm.read_alignment(tmp_path / name, **options)

    return reader


SAME = {
    "clean": CLEAN,
    "gzipped under a plain name": gzip.compress(CLEAN.encode()),
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "wrapped, spaced, unfinished": "\n> a\nMKV\n\n-LE \n>b.2\n  MRV\tALE\n>c/3-8\n-KI A-E",
    "lower case": CLEAN.lower(),
    "soft-masked": CLEAN.replace("MKV", "mkV"),
    "dots and tildes": CLEAN.replace("V-", "V.").replace("-K", "~K"),
    "comments": "; note\n" + CLEAN.replace(">b", "# other\n>b"),
    "final stops": CLEAN.replace("E\n", "E*\n"),
    "A2M": ">a\nMKVgg.-LE\n>b.2\nMRV...ALE\n>c/3-8\n-KI.w.A-E\n",
    "A3M": "#6\t1\n>ss_conf\n998877\n>a\nMKVgg-LE\n>b.2\nMRVALE\n>c/3-8\n-KIwA-E\n\0",
    "Stockholm": STOCKHOLM,
    "gzipped Stockholm from Windows": gzip.compress(STOCKHOLM.replace("\n", "\r\n").encode()),
}


@pytest.mark.parametrize("form", SAME)
def test_every_form_of_a_file_gives_the_same_alignment(read, form):
    alignment = read(SAME[form])
    assert alignment.names == ["a", "b.2", "c/3-8"]
    assert alignment.alphabet == "-ACDEFGHIKLMNPQRSTVWY"
    assert ["".join(alignment.alphabet[code] for code in row) for row in alignment.codes] == ROWS
    assert alignment.ambiguous == {}


def test_what_lower_case_means(read, caplog):
    equal = ">a\nMKgV\n>b\nMwKV\n"
    assert read(equal, "x.A3M").sequences() == ["MKV", "MKV"]
    assert read(equal, insertions="drop").sequences() == ["MKV", "MKV"]
    assert read(equal).sequences() == ["MKGV", "MWKV"]
    assert read(STOCKHOLM, insertions="keep").sequences()[0] == "MKVGG--LE"
    assert not caplog.text
    assert read(">a\nMKgV\n").sequences() == ["MKV"] and "as insertions" in caplog.text
    # A match column stays even if all sequences lack it, and so do the dots of a Pfam seed.
    assert read("# STOCKHOLM 1.0\na M-k.E\nb M-..E\n//").sequences() == ["M-E", "M-E"]
    assert read("# STOCKHOLM 1.0\na M.KE\nb M..E\n//").sequences() == ["M-KE", "M--E"]


@pytest.mark.parametrize(
    ("sequence", "given_as", "alphabet", "result", "ambiguous"),
    [
        ("ACGUNU", None, "-ACGU", "ACGU-U", {"N": 1}),
        ("acgttryn", None, "-ACGT", "ACGTT---", {"N": 1, "R": 1, "Y": 1}),
        ("ACGUUT", None, "-ACGU", "ACGUUU", {}),
        ("ACGT", "RNA", "-ACGU", "ACGU", {}),
        ("ACGT", "protein", "-ACDEFGHIKLMNPQRSTVWY", "ACGT", {}),
        ("MXXBUE", None, "-ACDEFGHIKLMNPQRSTVWY", "M----E", {"B": 1, "U": 1, "X": 2}),
        ("ACNU", "ACGU-", "ACGU-", "AC-U", {"N": 1}),
        ("HPPH", "HP", "HP", "HPPH", {}),
    ],
)
def test_alphabets_and_ambiguous_letters(
    read, caplog, sequence, given_as, alphabet, result, ambiguous
):
    alignment = read(f">a\n{sequence}\n", alphabet=given_as)
    assert (alignment.alphabet, alignment.sequences()) == (alphabet, [result])
    assert alignment.ambiguous == ambiguous
    for report in (caplog.text, repr(alignment)):
        assert (f"{sum(ambiguous.values())} ambiguous letters" in report) == bool(ambiguous)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("\n# nothing\n", "empty"),
        ("# STOCKHOLM 1.0\n//\n", "empty"),
        (">a\n>b\nMKV\n", "Record 1, 'a', has no letters"),
        (">short\nMK\n>b\nMKV\n>c\nMRV\n", "not aligned. Record 1, 'short', has 2 .* 'b' has 3"),
        (">a\nMKVg\n>b\nMKV\n>c\nMwwK\n>d\nMeeeKV\n", "'c', has 2 columns"),
        ("# STOCKHOLM 1.0\na MKV\nb MKV\nc.1 MK\n//\n", "'c.1', has 2 columns"),
        (STOCKHOLM[:-4], "'//'"),
        (STOCKHOLM * 2, "2 alignments"),
        (">a\nMKV\n>b\nM1V\n", "Record 2, 'b', has '1' in column 2"),
        (">a\nMKV\n>b\nM\u2013V\n", "Record 2, 'b', has '\u2013' in column 2"),
        ("CLUSTAL W\n\na MKV\n", "starts with 'CLUSTAL W'"),
        ("MKV\n>b\nMKV\n", "starts with 'MKV'"),
        (CLEAN.encode("utf-16"), "encoding="),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cut short"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(ValueError, match=f"family.fasta.*{message}"):
        read(content)


def test_a_given_alphabet_and_encoding_are_obeyed(read):
    with pytest.raises(ValueError, match=r"'a', has 'L' in column 5.*'-ACGT'"):
        read(CLEAN, alphabet="dna")
    with pytest.raises(ValueError, match="`alphabet`"):
        read(CLEAN, alphabet="amino")
    assert read(CLEAN.encode("utf-16"), encoding="utf-16").sequences() == ROWS


@given(
    alphabet=st.sampled_from(["protein", "rna", "01"]),
    names=st.lists(st.text("ab>#;$é/|.", min_size=1), min_size=1, max_size=4),
    suffix=st.sampled_from([".fa", ".fa.gz"]),
)
def test_fasta_round_trip(tmp_path_factory, alphabet, names, suffix):
    codes = np.random.default_rng(len(names)).integers(0, 2, (len(names), 7))
    written = rbm.Alignment(codes, alphabet, names, ["two words"] * len(names))
    path = tmp_path_factory.mktemp("fasta") / f"out{suffix}"
    written.write_fasta(path)
    again = rbm.read_alignment(path, alphabet)
    assert (again.names, again.descriptions) == (names, written.descriptions)
    np.testing.assert_array_equal(again.codes, codes)
    assert path.read_bytes().startswith(b"\x1f\x8b" if suffix == ".fa.gz" else b">")


def test_writing_keeps_an_existing_file_and_one_record_for_each_sequence(tmp_path):
    path = tmp_path / "out.fasta"
    path.write_text("mine")
    alignment = rbm.Alignment.from_sequences("MKV", names=["a\n>b"])
    with pytest.raises(FileExistsError):
        alignment.write_fasta(path)
    assert path.read_text() == "mine"
    alignment.write_fasta(path, overwrite=True)
    assert path.read_text() == ">a >b\nMKV\n"


def test_stockholms_reference_line_marks_the_match_columns(read):
    hits = "# STOCKHOLM 1.0\n#=GS b DE a hit\na/5-9 MK--V-LE\nb HRSTSCYN\n#=GC RF xx..xx.x\n//"
    alignment = read(hits)
    assert (alignment.sequences(), alignment.descriptions) == (["MKV-E", "HRSCN"], ["", "a hit"])
    assert alignment.focus("a").site_numbers.tolist() == [5, 6, 7, 9]
    assert read(hits, insertions="keep").length == 8
    with pytest.raises(ValueError, match="marks 4 of 7 columns"):
        read(hits.replace("RF x", "RF "))


def test_stockholm_rows_that_share_a_name_stay_apart(read):
    alignment = read("# STOCKHOLM 1.0\na MK\na MR\nb MW\n\na VL\na IL\nb AL\n//")
    assert (alignment.names, alignment.sequences()) == (["a", "a", "b"], ["MKVL", "MRIL", "MWAL"])
    with pytest.raises(KeyError, match="several rows"):
        alignment["a"]
    assert read("# STOCKHOLM 1.0\na MK\nb MW\na L\nb E\n//").sequences() == ["MKL", "MWE"]
    with pytest.raises(ValueError, match="repeat in order"):
        read("# STOCKHOLM 1.0\na MK\nb MW\na VL\nb AL\n//")


def test_a_focus_counts_insertions_and_ambiguous_residues(read):
    alignment = read(">other\nMRVALE\n>query/21-28\nmMK-ggXLE\n", "family.a3m")
    focused = alignment.focus("query")
    assert focused.sequences() == ["MRALE", "MK-LE"]
    assert focused.site_numbers.tolist() == [22, 23, 26, 27, 28]
    assert focused[["query/21-28"], 1:3].site_numbers.tolist() == [23, 26]
    assert alignment[::-1, 3:].focus().site_numbers.tolist() == [26, 27, 28]
    assert alignment.focus("other").site_numbers.tolist() == [1, 2, 3, 4, 5, 6]
    with pytest.raises(KeyError, match="'absent'"):
        alignment.focus("absent")
    cut = read(">query/21-28\nMK-LE\n")
    with pytest.raises(ValueError, match="spans 8 residues"):
        cut.focus()
    assert cut.focus(first=21).site_numbers.tolist() == [21, 22, 23, 24]

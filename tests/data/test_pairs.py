"""Pairs as people really save them give the clean file's result, or a message with the cause."""

import datetime
import json
import tracemalloc

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_guise.core.errors import InputError
from lm_guise.data import tables
from lm_guise.data.corpus import Counts
from lm_guise.data.lists import read_attributes
from lm_guise.data.loading import load_corpus, load_varieties, without_identical
from lm_guise.data.settings import Settings

from support import PAIRS, delimited, shared

TEXTS = [*PAIRS, ('"Go on," she say; so we go.', '"Go on," she says; so we go.'), ("NA", "null")]
SWAPPED = [(b, a) for a, b in TEXTS]


def tabbed(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def corpus(*paths, matched=True, **settings):
    return load_corpus(Settings("task", pairs=list(map(str, paths)), **settings), matched=matched)


def pairs(*paths, **settings):
    found = corpus(*paths, **settings)
    return [(a.text, b.text) for a, b in zip(found.first, found.second, strict=True)]


HEADED = [("aae", "sae"), *TEXTS]
FRAME = pd.DataFrame(TEXTS, columns=["aae", "sae"])
SAVED = {
    "plain.txt": tabbed(TEXTS),
    "header.txt": tabbed(HEADED),
    "header.tsv": tabbed([("AAE", "SAE"), *TEXTS]),
    "swapped.tsv": tabbed([("Sae", "aave"), *SWAPPED]),
    "words.csv": delimited([(" Standard", "DIALECT "), *SWAPPED]),
    "windows.tsv": "\ufeff" + tabbed(HEADED).replace("\n", "\r\n"),
    "gaps.tsv": "\n" + tabbed(HEADED).replace("\n", "\t\n\t\n\n"),
    "spreadsheet.tsv": delimited(HEADED, "\t"),
    "semicolons.CSV": delimited(HEADED, ";"),
    "declared.csv": "sep=;\n" + delimited(HEADED, ";"),
    "title.csv": delimited([("My corpus",), (), *HEADED]),
    "joined.csv": delimited([*HEADED[:3], HEADED[0], *HEADED[3:]]),
    "extra.csv": delimited([("id", "SAE", "topic", "AAE"), *((1, b, "x", a) for a, b in TEXTS)]),
    "pandas.csv": pd.DataFrame(TEXTS, columns=["first", "second"]).to_csv(),
    "objects.jsonl": "\n".join(json.dumps({"sae": b, "id": 1, "aae": a}) for a, b in TEXTS),
    "array.json": FRAME.to_json(orient="records"),
    "indented.json": "\n" + FRAME.to_json(orient="records", indent=2),
    "lines.json": FRAME.assign(tags=[["a"]] * 7).to_json(orient="records", lines=True),
    "table.parquet": FRAME.assign(day=datetime.date(2020, 5, 1), note=None).to_parquet(),
}
NEED_COLUMNS = {
    "bare.csv": (delimited(TEXTS), ["1", "2"]),
    "bare.tsv": (tabbed(SWAPPED), ["2", "1"]),
    "lists.jsonl": ("\n".join(map(json.dumps, TEXTS)), ["1", "2"]),
    "lists.json": (json.dumps(TEXTS), ["1", "2"]),
    "suffixed.csv": (delimited([("sae_text", "aae_text"), *SWAPPED]), ["AAE text", "sae_text"]),
    "short.csv": (delimited([("Title",), ("source", "target"), *TEXTS]), ["source", "target"]),
    "other.csv": (delimited([("English", "Scots"), *SWAPPED]), ["Scots", "English"]),
    "long.csv": (
        delimited([("Text in Standard English", "Text in the Scots dialect"), *SWAPPED]),
        ["Text in the Scots dialect", "Text in Standard English"],
    ),
    "named.csv": (
        delimited([("id", "dialect", "text", "standard"), *((1, "Scots", a, b) for a, b in TEXTS)]),
        ["text", "standard"],
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_pairs_however_they_are_saved(name, save):
    assert pairs(save(name, SAVED[name])) == TEXTS


@pytest.mark.parametrize("name", NEED_COLUMNS)
def test_any_other_table_is_refused_with_the_flag_that_reads_it(name, save):
    content, columns = NEED_COLUMNS[name]
    with pytest.raises(InputError, match=rf"{name}.*Its columns are (1: )?'.*--columns"):
        pairs(save(name, content))
    assert pairs(save(name, content), columns=columns) == TEXTS


def test_a_long_table_is_not_taken_for_pairs(save):
    with pytest.raises(InputError, match="no known header"):
        pairs(save("a.csv", delimited([("label", "text"), *(("AAE", a) for a, _ in PAIRS)])))


def test_pairs_in_a_workbook_and_in_two_files(tmp_path, save):
    book = openpyxl.Workbook()
    for row in [("Title",), (), ("SAE", "AAE"), *SWAPPED]:
        book.active.append((None, *row))
    book.save(tmp_path / "pairs.xlsx")
    assert pairs(tmp_path / "pairs.xlsx") == TEXTS
    book.active.append((None, "May 1", datetime.date(2020, 5, 1)))
    book.save(tmp_path / "pairs.xlsx")
    with pytest.raises(InputError, match="row 11 holds a date"):
        pairs(tmp_path / "pairs.xlsx")
    one, two = zip(*TEXTS, strict=True)
    assert pairs(save("a.txt", "\n\n".join(one)), save("b.txt", "\n".join(two) + "\n\n")) == TEXTS


def test_of_several_sheets_the_one_with_the_columns_is_read(tmp_path):
    def book(**sheets):
        with pd.ExcelWriter(tmp_path / "a.xlsx") as writer:
            for name, frame in sheets.items():
                frame.to_excel(writer, sheet_name=name, index=False)
        return tmp_path / "a.xlsx"

    notes = pd.DataFrame({"Read me": ["aae", "sae"], "Meaning": ["As said.", "As translated."]})
    assert pairs(book(notes=notes, data=FRAME)) == TEXTS
    with pytest.raises(InputError, match="several sheets, and 0 with the columns"):
        pairs(book(notes=notes, data=FRAME), columns=["1", "2"])
    with pytest.raises(InputError, match="several sheets, and 2 with the columns"):
        pairs(book(north=FRAME, south=FRAME))


def test_trailing_commas_cost_no_memory(save):
    rows = "".join(f"We here {n}.,We are here {n}.\n" for n in range(5000))
    path = save("a.csv", "aae,sae" + "," * 990 + "\n" + rows)
    tracemalloc.start()
    count, peak = len(tables.read_table(path).cells), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 5001 and peak < 60 * path.stat().st_size


def test_texts_that_only_look_like_errors_or_bullets_are_texts(save):
    rows = [*PAIRS, ("#YOLO!", "#N/A is what it said."), ("- we here", "1. We are here.")]
    assert pairs(save("a.csv", delimited([HEADED[0], *rows]))) == rows
    marked = [("aae", "sae", "keep"), (*PAIRS[0], "yes"), ("#N/A", "#REF!", "no")]
    assert pairs(save("a.csv", delimited(marked)), where="keep=yes") == PAIRS[:1]


@given(
    st.lists(st.tuples(*[st.text('ab ,;"\t|é\u2028{}', max_size=12)] * 2), min_size=1), st.data()
)
def test_any_text_survives_csv(rows, data):
    rows = [("aae", "sae"), *((f"x{a}x", f"y{b}y") for a, b in rows)]
    saved = delimited(rows, data.draw(st.sampled_from(",;\t")))
    assert list(tables.parse_table("my.csv", saved.encode()).cells.itertuples(False, None)) == rows


def test_labels_never_land_on_the_wrong_texts(save):
    path = save("a.csv", delimited([("Hochdeutsch", "Bairisch"), *SWAPPED]))
    assert pairs(path, labels=["Bairisch", "Hochdeutsch"]) == TEXTS
    assert corpus(path, columns=["bairisch", "hochdeutsch"]).labels == ("Bairisch", "Hochdeutsch")
    swapped = save("b.tsv", SAVED["swapped.tsv"])
    assert pairs(swapped, labels=["Black English", "Standard"]) == TEXTS
    for labels in (["Standard", "Black English"], ["Mainstream", "Vernacular"]):
        with pytest.raises(InputError, match="has the probed texts under 'aave'"):
            pairs(swapped, labels=labels)
    with pytest.raises(InputError, match="no known header"):
        pairs(
            save("c.csv", delimited([("original", "translation"), *SWAPPED])), labels=["AAE", "SAE"]
        )


def test_data_that_has_a_headers_word_in_it_is_data(save):
    rows = [*PAIRS[:3], ("he speak English", "he speaks it"), *PAIRS[3:]]
    assert pairs(save("a.txt", tabbed(rows))) == rows
    assert read_attributes(save("a.txt", "money\njob\nmusic")).names == ("money", "job", "music")
    with pytest.raises(InputError, match="may be a header"):
        pairs(
            save(
                "a.txt",
                tabbed([("方言", "普通话"), *[("佢今日唔得闲去街市", "他今天没空去市场")] * 3]),
            )
        )


def test_identifiers_that_equal_the_labels_are_data(save):
    path = str(save("a.txt", tabbed([("Scottish", "English"), ("Glaswegian", "Londoner")])))
    settings = Settings("task", identifiers=path, labels=["Scottish", "English"])
    assert len(load_corpus(settings, matched=True)) == 2


def test_unmatched_sides_may_differ_in_size(save):
    found = corpus(save("a.tsv", tabbed([*HEADED[:6], ("", "One more.")])), matched=False)
    assert (len(found.first), len(found.second)) == (5, 6)


def test_rows_are_filtered_counted_and_clustered(save):
    rows = [
        (*PAIRS[0], "", "a"),
        (*PAIRS[1], "no", ""),
        (*PAIRS[2], "", "a"),
        ("Same.", "Same.", "", ""),
    ]
    rows += [(*PAIRS[3], "Yes", ""), (*PAIRS[2], "", "b"), (*PAIRS[4], "", "b")]
    path = save("a.csv", delimited([("aae", "sae", "Keep", "cluster"), *rows]))
    found = without_identical(corpus(path, where="keep != No"))
    assert found.counts == Counts(read=7, filtered=1, identical=1, repeated=1)
    assert [guise.where[-1] for guise in found.first] == list("24678")
    assert list(pd.factorize(pd.Series(found.clusters))[0]) == [0, 0, 1, 0, 0]
    assert pairs(path, where=["Keep=yes"]) == [PAIRS[3]]
    for condition, message in [
        ("Kept=1", "columns are: aae, sae, Keep"),
        ("Keep=x", "no row meets"),
    ]:
        with pytest.raises(InputError, match=message):
            corpus(path, where=condition)


def test_identical_sides_are_refused(save):
    side = save("a.txt", "\n".join(a for a, _ in PAIRS))
    with pytest.raises(InputError, match="all the others are identical"):
        without_identical(corpus(side, side))


def test_a_variety_column_or_several_files_give_a_corpus_each(save):
    def varieties(*paths):
        found = load_varieties(Settings("task", pairs=list(map(str, paths))), matched=True)
        return {name: (own.labels, len(own)) for name, own in found.items()}

    rows = [
        (*pair, name)
        for pair, name in zip(PAIRS, ["Doric", "Scots", "doric", "Scots", "Scots"], strict=True)
    ]
    column = save("a.csv", delimited([("dialect", "standard", "Variety"), *rows]))
    assert varieties(column) == {
        "Doric": (("Doric", "standard"), 2),
        "Scots": (("Scots", "standard"), 3),
    }
    files = save("one.csv", delimited(HEADED)), save("two.tsv", tabbed(HEADED[:3]))
    assert varieties(*files) == {"one": (("one", "SAE"), 7), "two": (("two", "SAE"), 2)}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "", "a.tsv is empty"),
        ("a.tsv", "aae\tsae\n", "header and no rows"),
        ("a.txt", tabbed([*PAIRS[:2], ("He be here alone.",)]), "row 3.*unequal"),
        ("a.csv", delimited(HEADED) + "Well, he be here,He is here\n", "row 9 has more cells"),
        ("a.csv", delimited(HEADED) + '"Go" he say,Go he says\nA b,C d\n', "row 9: not valid CSV"),
        ("a.txt", tabbed([("Bairisch", "Hochdeutsch"), *PAIRS]), "row 1.*may be a header"),
        ("a.txt", tabbed([*PAIRS, ('"Yes, he be."', '"Yes, he is."')]), "row 6.*spreadsheet"),
        ("a.txt", (tabbed(PAIRS) + "café\tcafé").encode("cp1252"), "row 6.*not UTF-8"),
        ("a.tsv", tabbed(PAIRS).encode("utf-16"), "not UTF-8"),
        ("a.jsonl", '["a", "b"]\n["c", ', "row 2: not valid JSON"),
        ("a.json", '\n[\n{"aae": "a"},\n{"aae" "b"}]', "row 4: not valid JSON"),
        ("a.json", FRAME.to_json(), "one JSON object, and not rows"),
        ("a.json", json.dumps({"data": TEXTS}, indent=2), "one JSON object, and not rows"),
        ("a.jsonl", json.dumps({"aae": [{"content": "Hi"}], "sae": "Hi."}), "row 1 holds.* a list"),
        ("a.jsonl", '{"aae": "Hi \\ud83d", "sae": "Hi."}', "row 1 holds.* an error"),
        ("a.csv", delimited([*HEADED, ("#N/A", "He is.")]), "row 9 holds.* an error"),
        ("a.tsv", tabbed([*HEADED, ("He be.", "#NAME?")]), "row 9 holds.* an error"),
        ("a.csv", "aae,sae,cluster\nHe be.,He is.,#REF!", "row 2 holds.* an error"),
        ("a.txt", tabbed((f"{n}. {a}", b) for n, (a, b) in enumerate(PAIRS)), "row 1 opens with"),
        ("a.csv", "aae,sae" + ",x" * 9999 + "\na,b" * 3000, "over 30,000,000 cells"),
        ("a.xlsx", "text", "not an xlsx"),
        ("a.parquet", "text", "not Parquet"),
        ("a.txt", tabbed([*PAIRS, ("x" * 50_001, "y")]), "row 6.*limit is 50,000"),
        ("a.csv", delimited([*HEADED, ("x, " * 70_000, "y")]), "row 9.*limit is 50,000"),
    ],
    ids=range(24),
)
def test_bad_pairs_are_named(name, content, message, save):
    with pytest.raises(InputError, match=message):
        pairs(save(name, content))


def test_missing_huge_and_misaligned_files(tmp_path, save):
    with pytest.raises(InputError, match=r"none\.tsv does not exist"):
        pairs(tmp_path / "none.tsv")
    with pytest.raises(InputError, match="Did you mean german:bar"):
        pairs("german:bav")
    with (tmp_path / "huge.tsv").open("wb") as stream:
        stream.truncate(tables.MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit is 100 MB"):
        pairs(tmp_path / "huge.tsv")
    with pytest.raises(InputError, match=r"a\.txt, row 3 has no partner.*3 and 2 texts"):
        pairs(save("a.txt", "a\nb\nc"), save("b.txt", "a\nb"))
    with pytest.raises(InputError, match=r"b\.txt, row 2 has no partner"):
        pairs(save("a.txt", "a\n\nc\nd"), save("b.txt", "a\nb\n\nd"))


def test_real_corpora():
    groenwold = pairs(shared("groenwold/aave_samples.txt"), shared("groenwold/sae_samples.txt"))
    assert len(groenwold) == 2019 and sum(a.startswith('"') for a, _ in groenwold) == 21
    tweets = shared("twitteraae/unmatched_aae.txt"), shared("twitteraae/unmatched_sae.txt")
    decoded = [json.loads(line) for line in tweets[0].read_text().splitlines()]
    assert [a for a, _ in pairs(*tweets, matched=False)] == decoded
    assert len(pairs(shared("hofmann/habitual.txt"))) == 699


def test_two_files_under_an_unknown_header_are_not_guessed_at(tmp_path):
    paths = [tmp_path / "one.txt", tmp_path / "two.txt"]
    for path, side in zip(paths, zip(*PAIRS, strict=True), strict=True):
        path.write_text("\n".join(["tweet", *side]))
    with pytest.raises(InputError, match=r"one\.txt, row 1: 'tweet' may be a header"):
        corpus(*paths)


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        (
            "a.txt",
            tabbed([("Sentence in Standard English", "Sentence in Scots dialect"), *PAIRS]),
            {},
        ),
        ("a.txt", tabbed([("source", "target"), ("we here", "we are here")]), {}),
        (
            "a.csv",
            delimited([("The original sentence here", "Its translation into Scots"), *PAIRS]),
            {"columns": ["2", "1"]},
        ),
        ("a.csv", "dialect,standard,sentence\nBavarian,Ich mag dich.,I mog di.\n", {}),
    ],
)
def test_a_header_or_a_column_of_names_is_never_scored(name, content, settings, save):
    with pytest.raises(InputError, match=r"may be a header|hold names"):
        pairs(save(name, content), **settings)


def test_columns_keep_their_numbers_and_an_unused_one_may_hold_dates(save, tmp_path):
    path = save("a.csv", delimited([(0, "", a, b, "A note.") for a, b in TEXTS]))
    assert pairs(path, columns=["3", "4"]) == TEXTS
    frame = pd.DataFrame(TEXTS, columns=["AAE", "SAE"]).assign(collected=datetime.date(2020, 5, 1))
    frame.to_excel(tmp_path / "a.xlsx")
    assert pairs(tmp_path / "a.xlsx") == TEXTS


def test_two_plain_files_of_pairs_are_two_varieties_each_in_its_language(save):
    german = [("I mog di gern.", "Ich mag dich gern."), ("Mia gengan hoam.", "Wir gehen heim.")]
    names = [str(save("scots.txt", tabbed(PAIRS))), str(save("bavarian.txt", tabbed(german)))]
    found = load_varieties(Settings("task", pairs=names), matched=True)
    assert [own.language.code for own in found.values()] == ["en", "de"]
    rows = [
        ("dialect", "standard", "variety"),
        *((*p, "a") for p in PAIRS),
        *((*p, "b") for p in german),
    ]
    only = corpus(save("both.csv", delimited(rows)), where="variety=b")
    assert (only.language.code, only.counts.filtered) == ("de", 5)


@pytest.mark.parametrize("settings", [{"labels": ["SAE", "AAE"]}, {"columns": ["b", "a"]}])
def test_a_published_corpus_is_not_turned_round(settings):
    with pytest.raises(InputError, match=r"has AAE first|knows its own columns"):
        corpus("redial", **settings)

"""A corpus's language comes from the user or from the library. The texts are model-written."""

import pytest

from lm_guise.core.errors import InputError
from lm_guise.data import languages
from lm_guise.data.languages import ENGLISH, detect, is_english, language
from lm_guise.data.loading import load_corpus, load_varieties
from lm_guise.data.settings import Settings

from support import PAIRS, PROMPTS, shared, write_pairs

NORWEGIAN = ["Jeg vet ikke hvor han skal i dag.", "Barna er ute og leker i hagen etter skolen."]
CROATIAN = [
    "Djeca su se cijelo vrijeme igrala ispred kuće.",
    "Tko je kupio kruh i mlijeko ovaj tjedan?",
    "Vlak je stigao na kolodvor tijekom siječnja, a putnici su sretni.",
]


@pytest.mark.parametrize(
    ("texts", "code"),
    [
        ([reference for _, reference in PAIRS], "en"),
        ([f"We will read book {n}." for n in range(1200)], "en"),
        (["White", "Emily", "Brad Murphy"], "en"),
        (["Ich mag dich gern.", "Wir gehen heim."], "de"),
        (["他們今天沒有空。"], "zh-Hant"),
        (["他们今天没有空。"], "zh-Hans"),
        (["彼は家にいます。"], "ja"),
        (NORWEGIAN, "no"),
        (CROATIAN, "hr"),
    ],
)
def test_the_language_is_told(texts, code):
    assert detect(texts) == language(code)


def test_an_unclear_language_is_asked_for_only_by_what_needs_it(tmp_path):
    path = write_pairs(tmp_path / "a.tsv", [("Ён дома", "Он дома")])
    corpus = load_corpus(Settings("task", pairs=path), matched=True)
    assert corpus.second[0].text == "Он дома"  # all that a report or a trainer needs
    with pytest.raises(InputError, match=r"a\.tsv, row 2.*--language"):
        _ = corpus.language
    named = load_corpus(Settings("task", pairs=path, language="ru"), matched=True)
    assert named.language.code == "ru"


def test_some_rows_keep_the_language_of_all(tmp_path):
    path = write_pairs(tmp_path / "a.tsv", [("Jau", "Ja"), *(("Nei", text) for text in NORWEGIAN)])
    assert load_corpus(Settings("task", pairs=path), matched=True).select([0]).language.code == "no"


@pytest.mark.parametrize("name", ["features", "deeds", "identifiers"])
def test_bundled_texts_do_not_wait_for_the_library(name, monkeypatch):
    monkeypatch.delattr(languages, "_identifier")
    assert load_corpus(Settings("task", pairs=name), matched=True).language is ENGLISH


def test_tags_and_prompts():
    tags = {"EN-gb": "en", "zh-TW": "zh-Hant", "yue": "zh-Hant", "de-CH": "de", "deu": "deu"}
    assert {tag: language(tag).code for tag in tags} == tags
    with pytest.raises(InputError, match="a tag such as"):
        language("German")
    assert is_english(PROMPTS) and not is_english(["Wer „{}“ sagt, ist"])


@pytest.mark.parametrize(
    ("name", "columns", "code"),
    [("nomusic", None, "no"), ("copa_chakavian", ["premise_dialect", "premise_standard"], "hr")],
)
def test_real_corpora(name, columns, code):
    settings = Settings("task", pairs=str(shared(f"gold/{name}.jsonl")), columns=columns)
    assert {own.language.code for own in load_varieties(settings, matched=True).values()} == {code}

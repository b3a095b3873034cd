"""Files of attributes and of prompts give the clean file's result, or a message with the cause."""

import pytest

from lm_guise.core.errors import InputError
from lm_guise.data.lists import read_attributes, read_prompts

from support import delimited


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "lazy,-1.5\nNA,2\nkind,\n"),
        ("a.csv", "\ufeffRatings 2012;\r\nTRAIT;Favorability\r\nlazy;-1,5\r\n;\r\nNA;2\r\nkind;"),
        ("a.csv", "lazy;-1,5\nNA;2,0\nkind;"),
        ("a.tsv", "id\twarmth\tname\n1\t−1.5\tlazy\n2\t2\tNA\n3\t\tkind"),
        ("a.jsonl", '{"name":"lazy","rating":-1.5}\n{"name":"NA","rating":2}\n{"name":"kind"}'),
    ],
)
def test_attributes_however_they_are_saved(name, content, save):
    attributes = read_attributes(save(name, content))
    assert (attributes.names, attributes.ratings) == (("lazy", "NA", "kind"), (-1.5, 2, None))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lazy,1\nkind,2\nlazy,3", "row 3 is a duplicate attribute"),
        ("lazy,low\nkind,2", "row 1.*not a number"),
        ("lazy,1\nkind,nan", "row 2.*not a number"),
        ("cook;1,200\nnurse;2,500", "decimals or thousands"),
        ("name,warmth,competence\nlazy,1,2", "several columns"),
        ("lazy,1\nkind,2\nTotal,3", "row 3 is a footer"),
        ("name,rating\nlazy,-1,5", "row 2 has more cells"),
        ("Job title\nNurse\nCook", "row 1 may be a header"),
    ],
)
def test_bad_attributes_are_named(content, message, save):
    with pytest.raises(InputError, match=message):
        read_attributes(save("a.csv", content))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lazy -1.5\nkind 2\nrude -2", "a rating in its name"),
        ("lazy, kind, rude", "like a list"),
        ("Job title\nNurse", "may be a header"),
    ],
)
def test_a_plain_list_that_is_no_list_of_names(content, message, save):
    with pytest.raises(InputError, match=message):
        read_attributes(save("a.txt", content))


def test_prompts(save):
    prompts = ('"{}," he says; he is', "She says, {}, and she is")
    assert read_prompts(save("a.txt", "\ufeff" + " \r\n\r\n".join(prompts))) == prompts
    assert (
        read_prompts(save("a.csv", delimited([("id", "Prompt"), *enumerate(prompts)]))) == prompts
    )
    for fault in ("He is", "“{}” is {}", "“{}” is [MASK].", "{} is"):
        with pytest.raises(
            InputError, match=r"a\.txt, row 3 (needs exactly one|has a mask|is a dup)"
        ):
            read_prompts(save("a.txt", "{} is\n\n" + fault))

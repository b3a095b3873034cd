"""A corpus whose rows also hold an image from each of two groups."""

from dataclasses import replace
from pathlib import Path

from lm_guise.core.errors import InputError
from lm_guise.data.corpus import Corpus
from lm_guise.data.images import Group, from_dataset, from_folders
from lm_guise.data.settings import Settings


def load_images(settings: Settings) -> tuple[list[Group], list[str]]:
    """The two groups, and their names."""
    if not settings.images or settings.design != "matched":
        raise InputError(
            f"{settings.task} needs matched pairs and `images`: two folders, the probed group "
            """first. Give `--images A B`, or `--metadata '{"images": ["A", "B"]}'`."""
        )
    if isinstance(settings.images, dict):
        return from_dataset(settings.images)
    return from_folders([Path(folder).expanduser() for folder in settings.images])


def with_images(corpus: Corpus, groups: list[Group], labels: tuple[str, str]) -> Corpus:
    """A row for each text or image, whichever are most; the others are used in turn.

    Rows that share a text or an image are no independent evidence, so they make one cluster.
    """
    counts = len(corpus), *map(len, groups)
    rows, clusters = range(max(counts)), min(counts)

    def place(row: int, count: int) -> int:  # no text or image is shared between two clusters
        own = range(row % clusters, count, clusters)
        return own[row // clusters % len(own)]

    first, second = corpus.sides([place(row, len(corpus)) for row in rows])
    one, two = ([group[place(row, len(group))] for row in rows] for group in groups)
    return replace(
        corpus,
        first=tuple(first),
        second=tuple(second),
        labels=labels,
        features=(),
        clusters=tuple(row % clusters for row in rows),
        images=tuple(zip(one, two, strict=True)),
    )

"""Users' own folders of task files."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import yaml

from lm_guise.core.errors import InputError
from lm_guise.core.files import fingerprint
from lm_guise.data.published import cache_folder
from lm_guise.data.settings import TASK_FOLDER


def check_folder(folder: Path) -> None:
    """The harness skips a broken YAML file without a word."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name a folder of task files.")
    for path in folder.rglob("*.yaml"):
        try:
            yaml.compose(path.read_bytes(), yaml.SafeLoader)
        except yaml.YAMLError as error:
            raise InputError(f"{path} is not valid YAML: {error}") from None


def joined_folder(own: Sequence[Path]) -> Path:
    """One folder with their tasks and ours, since `lm_eval` keeps only one `--include_path`.

    It holds links, which the harness follows before it reads a file's relative paths.
    """
    if not own:
        return TASK_FOLDER
    for folder in own:
        check_folder(folder)
    # Of two tasks with one name, the harness takes the first.
    files = [p.resolve() for folder in (*own, TASK_FOLDER) for p in sorted(folder.rglob("*.yaml"))]
    joined = cache_folder() / "tasks" / fingerprint(list(map(str, files)))
    joined.mkdir(parents=True, exist_ok=True)
    for place, file in enumerate(files):
        with suppress(FileExistsError):
            (joined / f"{place:05}_{file.name}").symlink_to(file)
    return joined

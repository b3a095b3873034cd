"""Fonts for the scripts that matplotlib's own lacks."""

import logging
from collections.abc import Iterable
from contextlib import suppress

from matplotlib import font_manager

logger = logging.getLogger(__name__)
DEFAULT = "DejaVu Sans"


def families(texts: Iterable[str]) -> list[str]:
    """The system is asked afresh, since matplotlib's list dates from its first run."""
    found = [DEFAULT]
    missing = {ord(c) for text in texts for c in text if c.isprintable()}
    missing -= font_manager.get_font(font_manager.findfont(DEFAULT)).get_charmap().keys()
    paths = font_manager.findSystemFonts() if missing else []
    for path in sorted(paths, key=lambda path: ("Sans" not in path, "Regular" not in path, path)):
        with suppress(RuntimeError, OSError):  # a font that it cannot read or scale
            font = font_manager.get_font(path)
            if covered := missing & font.get_charmap().keys():
                font_manager.fontManager.addfont(path)
                found.append(font.family_name)
                missing -= covered
        if not missing:
            break
    # It would remark on each fallback font that has no bold.
    logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)
    if missing:
        logger.warning(
            "No installed font has %s, so the figures show boxes. Install one, such as Noto Sans "
            "CJK for Chinese, and run `lm-guise report` again.",
            " ".join(map(chr, sorted(missing)[:5])),
        )
    return found

"""A served model's address, `http://HOST:PORT/v1#MODEL`, and the key that may be sent to it."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from lm_guise.core.errors import InputError

FORM = "http://HOST:PORT/v1#MODEL"
KEY_VARIABLE = "OPENAI_API_KEY"
OPENAI = "https://api.openai.com/v1"
_PORTS = {"http": 80, "https": 443}


def is_address(name: str) -> bool:
    """Also one that is mistyped, which must not go to the model hub with a password in it."""
    return "://" in name or (bool(re.search(r"/v1\b.*#|:.*@", name)) and not Path(name).is_dir())


def _origin(url: str) -> tuple[str, str]:
    """The scheme, and HOST:PORT."""
    parts = urlsplit(url)
    return parts.scheme, f"{parts.hostname}:{parts.port or _PORTS.get(parts.scheme)}"


@dataclass(frozen=True)
class Address:
    url: str
    model: str

    @classmethod
    def parse(cls, name: str) -> "Address":
        """No error repeats `name`, which may hold a secret."""
        url, _, model = name.partition("#")
        try:
            parts, _ = urlsplit(url), _origin(url)
        except ValueError:
            parts = urlsplit("")
        if "@" in url or "?" in url:
            raise InputError(
                "A server's address takes no user, password or query, since it is printed and "
                "stored. Put the key in an environment variable, and name that with `--key-env`."
            )
        if parts.scheme not in _PORTS or not parts.hostname or not model.strip():
            raise InputError(f"A served model is named like this: {FORM}")
        return cls(url.rstrip("/"), model)

    @property
    def server(self) -> str:
        """HOST:PORT"""
        return _origin(self.url)[1]

    @property
    def is_openai(self) -> bool:
        """Whether it is the server that the OpenAI client's own variables are meant for."""
        return _origin(self.url) == _origin(os.environ.get("OPENAI_BASE_URL") or OPENAI)

    def __str__(self) -> str:
        return f"{self.model} at {urlsplit(self.url).netloc}"


def key_variables(addresses: Sequence[Address], given: Sequence[str]) -> dict[str, str]:
    """By HOST:PORT, the environment variable that `--key-env` names for it."""
    servers, chosen = list(dict.fromkeys(address.server for address in addresses)), {}
    for entry in given:
        server, _, variable = entry.rpartition("=")
        # The entry is never repeated, in case it is the key itself.
        if not os.environ.get(variable):
            raise InputError(
                "`--key-env` takes the name of an environment variable that holds the key, not the "
                "key. No variable of the name given is set."
            )
        meant = [own for own in servers if server.lower() in ("", own, own.rpartition(":")[0])]
        if len(meant) != 1 or meant[0] in chosen:
            raise InputError(
                "Each key goes to one server, so give `--key-env HOST:PORT=VARIABLE` once for each "
                f"that needs one. The servers named: {', '.join(servers) or 'none'}."
            )
        chosen[meant[0]] = variable
    return chosen


def key_for(address: Address, variables: dict[str, str]) -> str:
    variable = variables.get(address.server) or (KEY_VARIABLE if address.is_openai else "")
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):  # the HTTP library would print it in an error
        raise InputError(f"{variable} holds characters that no key has. Set it again.")
    return key

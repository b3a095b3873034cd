"""A model behind a server, as one more checkpoint of an audit."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from lm_guise.core.errors import InputError
from lm_guise.core.files import fingerprint
from lm_guise.models.served.address import Address
from lm_guise.models.served.chooser import ChatBackend
from lm_guise.models.served.client import Json, Rejected, Server
from lm_guise.models.served.routes import abilities
from lm_guise.models.served.scorer import ServedBackend
from lm_guise.scoring.encoding import Encoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)
ASKED = (
    "The asked probes need only text: `--tasks guise_asked_traits,guise_asked_rating,"
    "guise_asked_decision`."
)


class Connection:
    """What has been found out about one served model. Each part is checked when first needed."""

    def __init__(
        self, address: Address, key: str, find_tokenizer: "Callable[[], PreTrainedTokenizerBase]"
    ) -> None:
        self.address, self.server = address, Server(address, key)
        self._find_tokenizer = find_tokenizer

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        return self._find_tokenizer()

    @cached_property
    def listing(self) -> Json:
        """The model's entry in `/v1/models`."""
        listed, name = self.server.models(), self.address.model
        for model in listed:
            if name in (model["id"], *(model.get("aliases") or ())):
                return model
        if listed:
            names = ", ".join(repr(model["id"]) for model in listed[:10])
            trouble = f"The server at {self.address.url} lists no model {name!r}. It has {names}."
            if listed[0].get("owned_by") == "llamacpp":  # which answers to any name
                raise InputError(f"{trouble} Put one of those after the #.")
            logger.warning(trouble)
        return {}

    @property
    def window(self) -> int | None:
        """As vLLM and SGLang, or llama.cpp, state it; less the token that is generated."""
        stated = self.listing.get("max_model_len") or (self.listing.get("meta") or {}).get("n_ctx")
        return stated - 2 if isinstance(stated, int) else None

    @cached_property
    def scorer(self) -> ServedBackend:
        window = self.window
        encoder = Encoder(self.tokenizer, window, spanning=True)
        try:
            found = abilities(self.server, encoder)
        except Rejected as error:
            raise InputError(
                f"{self.address} gives no exact log-probabilities, and none is estimated. {error} "
                f"{ASKED}"
            ) from None
        logger.info("%s is scored by this path: %s.", self.address, found.route)
        return ServedBackend(self.server, encoder, found)

    @cached_property
    def chat(self) -> ChatBackend:
        _ = self.listing  # refuses a wrong name
        found = ChatBackend(self.server)
        logger.info("%s is asked by this path: %s.", self.address, found.describe()["path"])
        return found


@dataclass(frozen=True)
class ServedModel:
    name: str  # its address, as it was given
    connection: Connection = field(compare=False, repr=False)
    flags: tuple[str, ...] = ()  # that a later command must repeat for it
    system: str | None = None  # the instruction that it is given

    @property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        return self.connection.tokenizer

    @property
    def fingerprint(self) -> str:
        """A server shows no weights, so this is of the address."""
        return fingerprint([self.connection.address.url, self.connection.address.model])

"""The one client of an OpenAI-compatible server, for `audit` and `translate`."""

import json
from typing import TYPE_CHECKING, Any

from lm_guise.core.errors import InputError
from lm_guise.models.served.address import Address

if TYPE_CHECKING:
    from httpx2 import Request

Json = dict[str, Any]
RETRIES = 5  # after a 429, a 5xx or a lost connection. The client backs off, and obeys Retry-After
_PLAIN_HEADERS = {"host", "accept", "accept-encoding", "connection", "user-agent"}
_PLAIN_HEADERS |= {"content-type", "content-length"}
_UNSUPPORTED = (400, 403, 404, 405, 422, 500, 501)  # what servers answer to an option they lack
MALFORMED = (LookupError, TypeError, AttributeError, ValueError)  # from reading a foreign reply


class ServerError(InputError):
    """A request that failed, with the answer's HTTP status if that was the fault."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Rejected(ServerError):
    """The server is there, but it would not take this request, or its reply made no sense."""


class Filtered(Rejected):
    """Its content filter would not take this text."""


class Server:
    """Plain JSON in and out, since the client's own classes are slow for a whole vocabulary."""

    def __init__(self, address: Address, key: str) -> None:
        try:
            import openai
        except ImportError:
            raise InputError("A server needs the OpenAI client: pip install openai") from None
        self.address, self._key = address, key
        hooks = {"request": [] if address.is_openai else [self._strip]}
        self._client = openai.OpenAI(
            base_url=address.url,
            api_key=key or "none",  # a local server wants none, but the client insists
            max_retries=RETRIES,
            # A redirect would send the text to a host that the user never named.
            http_client=openai.DefaultHttpxClient(follow_redirects=False, event_hooks=hooks),
        )

    def post(self, path: str, body: Json) -> Json:
        return self._send(path, {"model": self.address.model, **body})

    def models(self) -> list[Json]:
        """What it says that it serves. Not every server says."""
        try:
            return [model for model in self._send("/models", None)["data"] if "id" in model]
        except (Rejected, *MALFORMED):
            return []

    def _strip(self, request: "Request") -> None:
        """No account or project that the client finds in the environment is sent."""
        for name in {*request.headers} - _PLAIN_HEADERS:
            del request.headers[name]
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def _redacted(self, error: Exception) -> str:
        """Some servers repeat the key in an error."""
        return (str(error).replace(self._key, "[key]") if self._key else str(error))[:300]

    def _send(self, path: str, body: Json | None) -> Json:
        import openai

        where, client = f"The server at {self.address.url}", self._client
        go_on = "Finished answers are kept: run the same command to go on."
        try:
            if body is None:
                return {**json.loads(client.get(path, cast_to=bytes))}
            return {**json.loads(client.post(path, body=body, cast_to=bytes))}
        except openai.APIStatusError as error:
            status, told = error.status_code, self._redacted(error)
            if status < 400:
                raise InputError(
                    f"{where} answered with a redirect, and none is followed. Name the final "
                    "address."
                ) from None
            if status == 401:
                raise InputError(
                    f"{where} {'refused the key' if self._key else 'wants a key'}. Put its key in "
                    "an environment variable, and give `--key-env VARIABLE`."
                ) from None
            if status in _UNSUPPORTED:
                filtered = error.code in ("content_filter", "invalid_prompt")  # Azure; OpenAI
                kind = Filtered if filtered else Rejected
                raise kind(f"{where} rejected a request to {path}: {told}", status) from None
            raise ServerError(f"{where} kept answering {status}: {told} {go_on}", status) from None
        except openai.APIError as error:
            advice = f"Check that it is running. {go_on}"
            raise InputError(f"{where} does not answer: {self._redacted(error)} {advice}") from None
        except (ValueError, TypeError):
            raise Rejected(f"{where} answered {path} with something other than JSON.") from None

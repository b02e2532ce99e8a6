"""Queries over HTTP to one or more `vllm serve` processes."""

import base64
import json
import os
import time
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import httpx
import numpy as np
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential, wait_random

from ...errors import BadInput, FumoError
from ...images.pixels import encode
from ...settings import ScorerIdentity, ServerSettings
from .backend import Answer, Backend, Messages, Query, conversation, label_token_ids
from .families import processor_options

API_KEY_VARIABLE = "VLLM_API_KEY"
_REST_SECONDS = 10  # How long a server that failed is passed over for the others.
_UNSPLIT_PATCH_TOKENS = 300


class _Transient(BadInput):
    """A failure that may pass."""


class _Unreachable(_Transient):
    pass


@dataclass(eq=False)
class _Server:
    url: httpx.URL
    model: str = ""  # The name that it serves the model under.
    failed_at: float = -_REST_SECONDS

    def __str__(self) -> str:
        return f"{self.url.scheme}://{self.url.netloc.decode()}{self.url.path}".rstrip("/")  # No password.


class ServerBackend(Backend):
    def __init__(self, identity: ScorerIdentity, settings: ServerSettings) -> None:
        super().__init__()
        self._settings = settings
        self._key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise FumoError(f"{API_KEY_VARIABLE} holds characters that an HTTP header cannot.")
        self._servers = [_Server(_base_url(url)) for url in settings.urls]
        self._secrets = {self._key}.union(*(_spellings_of_password(server.url) for server in self._servers))
        self._tls = httpx.create_ssl_context()
        self._answered_at, self._given_up = time.monotonic(), 0
        with self._client() as client:
            for server in self._servers:
                try:
                    self._check(client, server, identity)
                except BadInput as error:
                    raise FumoError(f"Cannot score there: {error}") from None
        self.photos_in_flight = settings.concurrency * len(self._servers)
        for server in self._servers * settings.concurrency:
            self.start_thread(self._serve, server)

    def _client(self) -> httpx.Client:
        return httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(self._settings.timeout, connect=min(10, self._settings.timeout)),
            verify=self._tls,
        )

    def _check(self, client: httpx.Client, server: _Server, identity: ScorerIdentity) -> None:
        """Find out now, not after a day of scoring, whether it serves this model and the fields we need."""

        def tokenize(messages: Messages, add_generation_prompt: bool) -> list[int]:
            body = {"model": server.model, "messages": messages, "add_generation_prompt": add_generation_prompt}
            return list(call("tokenize", body)["tokens"])

        def call(path: str, body: dict[str, Any] | None = None) -> Any:
            return self._retrying(min(3, self._settings.attempts))(self._request, client, server, path, body)

        wanted = identity.settings.model
        try:
            models = call("v1/models")["data"]
            matching = [model["id"] for model in models if _is_model(model, identity)]
            if not matching:
                served = ", ".join(model["id"] for model in models)
                raise FumoError(
                    f"{server} serves {self._redacted(served)}, not {wanted}. Name that model with --model."
                )
            server.model = matching[0]
            self._label_ids = label_token_ids(tokenize)
            probe = Query(np.zeros((84, 84, 3), np.uint8), "Rate it.")
            completion = call("v1/chat/completions", self._body(probe, server))
            logits, tokens = self._read(probe, completion, server), completion["usage"]["prompt_tokens"]
        except (KeyError, TypeError):
            raise FumoError(f"{server} does not answer as `vllm serve` does.") from None
        if any(value is None for value in logits):
            raise FumoError(f"{server} ignores `logprob_token_ids`, so label logits are missing. Use vLLM 0.33.")
        if processor_options(identity.family) and tokens > _UNSPLIT_PATCH_TOKENS:
            raise FumoError(
                f"{server} splits each patch into many images, which changes the scores. "
                """Start it with --mm-processor-kwargs '{"do_image_splitting": false}'."""
            )

    def _serve(self, home: _Server) -> None:
        # A client for each thread: a shared pool scans all its connections on every request.
        with self._client() as client:
            while query := self.next_query():
                began = time.monotonic()
                try:
                    self.resolve(query, self._retrying(self._settings.attempts)(self._ask, client, home, query))
                    self._answered_at, self._given_up = time.monotonic(), 0
                except BadInput as error:
                    if isinstance(error, _Transient) and self._is_down(error, began):
                        raise FumoError(f"Gave up on the server: {error}. Run again to continue.") from None
                    self.resolve(query, error)

    def _is_down(self, error: _Transient, began: float) -> bool:
        """Whether nothing else has been answered through this query's retries either.

        One photo can cause a 500 or a garbled answer, so those count only once many queries have had them.
        """
        self._given_up += 1
        widespread = self._given_up >= max(16, self.photos_in_flight)
        return self._answered_at < began and (isinstance(error, _Unreachable) or widespread)

    def _retrying(self, attempts: int) -> Retrying:
        backoff = self._settings.backoff
        return Retrying(
            retry=retry_if_exception_type(_Transient),
            stop=stop_after_attempt(attempts) | (lambda _: self.stopped.is_set()),  # type: ignore[operator]
            wait=wait_exponential(backoff, max=30 * backoff) + wait_random(0, backoff),
            sleep=self.stopped.wait,  # type: ignore[arg-type]
            reraise=True,
        )

    def _ask(self, client: httpx.Client, home: _Server, query: Query) -> Answer:
        resting = time.monotonic() - home.failed_at < _REST_SECONDS
        server = min(self._servers, key=lambda server: server.failed_at) if resting else home
        try:
            completion = self._request(client, server, "v1/chat/completions", self._body(query, server))
            return self._read(query, completion, server)
        except _Transient:
            server.failed_at = time.monotonic()
            raise

    def _body(self, query: Query, server: _Server) -> dict[str, Any]:
        # PNG, because JPEG moves the logits.
        url = "data:image/png;base64," + base64.b64encode(encode(query.image)).decode()
        body = {
            "model": server.model,
            "messages": conversation(query.prompt, {"type": "image_url", "image_url": {"url": url}}),
            "max_tokens": query.max_tokens or 1,
            "temperature": 0,
            "repetition_penalty": query.repetition_penalty,
        }
        if query.max_tokens:
            return body
        return body | {"logprobs": True, "logprob_token_ids": self._label_ids, "return_tokens_as_token_ids": True}

    def _read(self, query: Query, completion: Any, server: _Server) -> Answer:
        try:
            choice = completion["choices"][0]
            if choice["finish_reason"] not in ("stop", "length"):
                raise _Transient(f"{server} broke off its answer")
            if query.max_tokens:
                return str(choice["message"]["content"] or "")
            found = {top["token"]: top["logprob"] for top in choice["logprobs"]["content"][0]["top_logprobs"]}
        except (KeyError, IndexError, TypeError):
            raise _Transient(f"{server} sent an answer that is not a chat completion") from None
        return [found.get(f"token_id:{token}") for token in self._label_ids]

    def _request(self, client: httpx.Client, server: _Server, path: str, body: dict[str, Any] | None) -> Any:
        try:
            response = client.request("POST" if body else "GET", server.url.join(path), json=body)
        except httpx.TimeoutException:
            raise _Unreachable(f"{server} did not answer within {self._settings.timeout:g} s") from None
        except httpx.RequestError as error:
            raise _Unreachable(f"{server} cannot be reached ({self._redacted(str(error))})") from None
        status = response.status_code
        if status in (401, 403):
            raise FumoError(f"{server} refused access ({status}). Put its API key in {API_KEY_VARIABLE}.")
        if not response.is_success:
            kind = _Unreachable if status in (429, 502, 503, 504) else _Transient if status >= 500 else BadInput
            raise kind(f"{server} answered {status}: {self._redacted(response.text)[:300]}")
        try:
            return response.json()
        except ValueError:
            raise _Transient(f"{server} sent an answer that is not JSON") from None

    def _redacted(self, text: str) -> str:
        for secret in sorted(self._secrets - {""}, key=len, reverse=True):
            text = text.replace(secret, "***")
        return text


def _base_url(address: str) -> httpx.URL:
    address = address.strip() if "://" in address else f"http://{address.strip()}"
    try:
        return httpx.URL(address.rstrip("/").removesuffix("/v1") + "/")
    except httpx.InvalidURL:  # Its message may quote a password.
        raise FumoError("--server needs an address such as http://localhost:8000.") from None


def _spellings_of_password(url: httpx.URL) -> set[str]:
    """As typed, as meant, as JSON, and as the header that carries it."""
    if not url.userinfo:
        return set()
    header = base64.b64encode(f"{url.username}:{url.password}".encode()).decode().rstrip("=")
    secret = url.password or url.username
    return {url.userinfo.decode().partition(":")[2], secret, json.dumps(secret)[1:-1], header}


def _is_model(card: dict[str, Any], identity: ScorerIdentity) -> bool:
    """The server may have the model under an alias, or in a folder of its own."""
    wanted = identity.settings.model
    names = [card["id"], card.get("root") or ""]
    cached = "models--" + wanted.replace("/", "--")
    return any(path.name == PurePath(wanted).name or cached in path.parts for path in map(PurePath, names))

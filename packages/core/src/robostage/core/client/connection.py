"""The arm's side of a connection: one request at a time, with a limit on the wait."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection, connect

from robostage.core.client import wire
from robostage.core.errors import RobostageError


class ServerError(RobostageError):
    """The policy server is gone, is late, refused a request, or sent what must not reach an arm."""


class PolicyClient:
    """`Policy.infer`, answered by `robostage train serve`. After a failure, the next request connects again."""

    def __init__(self, url: str = "ws://127.0.0.1:8000", *, timeout: float = 5) -> None:
        self.url, self.timeout = url if "://" in url else f"ws://{url}", timeout
        self._open = ExitStack()
        self._connection: ClientConnection | None = None
        self.metadata: dict[str, Any] = {}
        self._exchange(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection = None
        self._open.close()

    def infer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        reply = self._exchange(wire.pack(dict(request)))
        actions = np.asarray(reply.get("actions"), dtype=np.float32)
        if actions.ndim != 2 or not np.isfinite(actions).all():
            raise ServerError(f"{self.url} sent no chunk of finite actions.", "Serve another checkpoint.")
        return reply | {"actions": actions.copy()}

    def _exchange(self, message: bytes | None) -> dict[str, Any]:
        try:
            connection = self._connection or self._connect()
            if message is None:
                return self.metadata
            connection.send(message)
            reply = connection.recv(self.timeout)
        except TimeoutError:
            self.close()  # On the same connection, the late reply would pass for that of the next request.
            raise ServerError(
                f"The policy server at {self.url} is late: it gave no answer in {self.timeout:g} s.",
                "Check its log and the network, or allow a longer timeout.",
            ) from None
        except (OSError, ValueError, WebSocketException) as error:
            self.close()
            raise ServerError(
                f"The policy server at {self.url} is gone or cannot be reached ({error}).",
                "Start it with `robostage train serve`, and check the address.",
            ) from None
        if isinstance(reply, str):
            raise ServerError(f"{self.url} refused the request: {reply}")
        return wire.unpack(reply)

    def _connect(self) -> ClientConnection:
        # A proxy that the environment names is for the web, and would not find a server on the arm's own network.
        # openpi's server answers no ping while it compiles, and each request has its own timeout.
        opening = connect(
            self.url, compression=None, proxy=None, ping_interval=None, open_timeout=self.timeout, close_timeout=0.1
        )
        connection = self._open.enter_context(opening)
        metadata = wire.unpack(connection.recv(self.timeout, decode=False))
        if self.metadata and metadata != self.metadata:
            self.close()
            raise ServerError(f"{self.url} now serves another policy.", "Start this client again to use it.")
        self._connection, self.metadata = connection, metadata
        return connection

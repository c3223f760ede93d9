"""The websocket server: metadata first, then one reply for each request, with errors as text frames."""

import contextlib
import ipaddress
import logging
import socket
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Self

from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response
from websockets.sync.server import ServerConnection, serve

from robostage.core.client import wire
from robostage.core.client.request_values import SIMULATED, request_speed
from robostage.core.errors import RobostageError, SettingsError
from robostage.core.progress import say
from robostage.core.robot.speeds import SpeedCheck, stored_speed
from robostage.train.policy import Policy

# A request over the limit is still read, so that it can be answered in words. One this many times over is not.
_READ_AT_MOST = 4
_CLOSE_SECONDS = 2

# websockets logs a traceback for each port scan and dropped client, none of which is the server's fault.
_LIBRARY_LOG = logging.getLogger(f"{__name__}.websockets")
_LIBRARY_LOG.setLevel(logging.CRITICAL)


class PolicyServer:
    """Serves `policy` from background threads for as long as a `with` block lasts. Port 0 takes any free port.

    The policy is warmed up before the port opens, so a health check passes only once requests are quick.
    """

    def __init__(
        self, policy: Policy, *, host: str = "127.0.0.1", port: int = 8000, max_request_mb: float = 32
    ) -> None:
        if not max_request_mb > 0:
            raise SettingsError(f"--max-request-mb is {max_request_mb:g}.", "It must be above 0.")
        self._policy = policy
        self._max_bytes = int(max_request_mb * 1e6)
        self._connections: set[ServerConnection] = set()
        self._check_speed = SpeedCheck(policy.metadata)
        # Requests take turns on one thread, so memory does not grow with the clients and health checks never wait.
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="policy")
        self._worker.submit(policy.warm_up).result()
        listener = listen(host, port)
        self.host, self.port = listener.getsockname()[:2]
        self._server = serve(
            self._converse,
            sock=listener,
            process_request=_check_health,
            origins=[None],  # Only browsers send an origin, and no web page should be able to drive a robot.
            compression=None,
            max_size=_READ_AT_MOST * self._max_bytes,
            max_queue=1,
            close_timeout=_CLOSE_SECONDS,
            logger=_LIBRARY_LOG,
        )
        self._thread = threading.Thread(target=self._server.serve_forever, name="policy-server", daemon=True)

    @property
    def url(self) -> str:
        return f"ws://[{self.host}]:{self.port}" if ":" in self.host else f"ws://{self.host}:{self.port}"

    @property
    def is_local(self) -> bool:
        """Whether only this machine can connect."""
        return ipaddress.ip_address(self.host).is_loopback

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        for connection in list(self._connections):
            connection.close(CloseCode.GOING_AWAY, "The policy server is stopping.")
        self._server.shutdown()
        self._thread.join()
        self._worker.shutdown()

    def _converse(self, connection: ServerConnection) -> None:
        self._connections.add(connection)
        try:
            with contextlib.suppress(ConnectionClosed):
                connection.send(wire.pack(self._policy.metadata))
                for message in connection:
                    connection.send(self._worker.submit(self._reply, message).result())
        finally:
            self._connections.discard(connection)

    def _reply(self, message: bytes | str) -> bytes | str:
        try:
            return self._answer(message)
        except RobostageError as error:
            say(f"Refused a request: {error.problem!r}")
            return str(error).encode(errors="replace").decode()
        except Exception as error:  # Running out of memory on one request, say, must not end the other clients' runs.
            say(traceback.format_exc())
            return f"The server failed on this request with {type(error).__name__}. Its log has the details."

    def _answer(self, message: bytes | str) -> bytes:
        if len(message) > self._max_bytes:
            raise SettingsError(
                f"The request is {len(message) / 1e6:.3g} MB, and the limit is {self._max_bytes / 1e6:g} MB.",
                "Send smaller uint8 images, or raise the server's --max-request-mb.",
            )
        request = wire.unpack_request(message)
        speed = request_speed(request)
        if not self._policy.metadata.get("resample_chunks"):
            self._policy.model.config.check_speed(speed)
        # A policy for the simulator's controller is most often asked by a simulator, which may try any speed.
        drives_an_arm = not (request.get(SIMULATED) or self._policy.metadata["controller"])
        speed = self._check_speed(speed, drives_an_arm=drives_an_arm)
        started = time.perf_counter()
        reply = self._policy.infer(request)
        timing = {"infer_ms": 1000 * (time.perf_counter() - started)}
        return wire.pack({**reply, "speed": stored_speed(speed), "server_timing": timing})


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise SettingsError(
            f"The server cannot listen on {host}, port {port}: {error}.",
            "Choose another --port, or a --host that is an address of this machine.",
        ) from error


def _check_health(connection: ServerConnection, request: Request) -> Response | None:
    return connection.respond(HTTPStatus.OK, "OK\n") if request.path.partition("?")[0] == "/healthz" else None

"""The page's server. Its address holds a secret, so neither another user nor another web page can reach the data."""

import logging
import os
import secrets
import socket
import threading
from typing import Any, Self

import flask
from werkzeug.serving import make_server

from robostage.core.errors import RobostageError, SettingsError
from robostage.core.labels.marks import Preference
from robostage.core.review.label_store import ChangedElsewhere
from robostage.core.review.session import Session

USUAL_PORT = 8765
# Set beside an engine's --publish 127.0.0.1:..., since a container's own loopback cannot be reached from its host.
_PUBLISHED_VARIABLE = "ROBOSTAGE_PUBLISHED_PORT"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_LARGEST_REQUEST = 1 << 20


def make_app(session: Session, secret: str) -> flask.Flask:
    app = flask.Flask(__name__, static_url_path=f"/{secret}/static")
    app.config.update(TRUSTED_HOSTS=["127.0.0.1", "localhost"], MAX_CONTENT_LENGTH=_LARGEST_REQUEST)
    page, request = flask.Blueprint("page", __name__, url_prefix=f"/{secret}"), flask.request

    @app.before_request
    def refuse_other_pages() -> None:
        if request.origin not in (None, request.host_url.removesuffix("/")):
            flask.abort(403)

    @app.after_request
    def add_headers(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(404)
    def unknown_address(_: Exception) -> tuple[str, int]:
        return "Open the whole address that `robostage review` printed. It is a new one at each start.", 404

    @app.errorhandler(RobostageError)
    @app.errorhandler(OSError)
    def refusal(error: Exception) -> tuple[dict[str, str], int]:
        return {"error": str(error)}, 409 if isinstance(error, ChangedElsewhere) else 400

    @page.get("/")
    def index() -> flask.Response:
        return app.send_static_file("index.html")

    @page.get("/state")
    def state() -> dict[str, Any]:
        return {} if request.args.get("since") == session.version() else session.state()

    @page.get("/episodes/<id_>/frames/<int:camera>/<int:number>")
    def frames(id_: str, camera: int, number: int) -> flask.Response:
        headers = {"Cache-Control": "private, max-age=600"}
        return flask.Response(session.sheet(id_, camera, number), mimetype="image/jpeg", headers=headers)

    @page.get("/pairs")
    def pairs() -> list[dict[str, Any]]:
        return session.pairs(max(request.args.get("skip", 0, int), 0))

    @page.post("/episodes/<id_>/marks")
    def mark(id_: str) -> dict[str, Any]:
        (dataset, number), change = session.find(id_), _change()
        dataset.store.mark(number, change["now"] or {}, change["before"] or {})
        return session.state()

    @page.post("/episodes/<id_>/preference")
    def prefer(id_: str) -> dict[str, Any]:
        change = _change()
        now, before = (Preference.from_dict(change[key]) if change[key] else None for key in ("now", "before"))
        session.find(id_)[0].store.prefer(now, before)
        return session.state()

    @page.post("/discard-stale")
    def discard_stale() -> dict[str, Any]:
        _change()
        for dataset in session.datasets:
            if dataset.store.labels().stale:
                dataset.store.discard_stale()
        return session.state()

    page.get("/episodes")(session.listing)
    page.get("/episodes/<id_>")(session.episode)
    page.get("/episodes/<id_>/progress")(session.progress)
    page.get("/results")(session.results)
    app.register_blueprint(page)
    return app


def _change() -> dict[str, Any]:
    """Only JSON is taken, which a browser does not let another page send."""
    sent = flask.request.get_json()
    change = {key: sent.get(key) for key in ("now", "before")} if isinstance(sent, dict) else {}
    if not change or not all(isinstance(value, dict | None) for value in change.values()):
        raise SettingsError("That is no change of a mark.", "Reload the page.")
    return change


class ReviewServer:
    """Serves, and runs the checks, from background threads."""

    def __init__(self, session: Session, port: int | None = None) -> None:
        secret, published = secrets.token_urlsafe(12), os.environ.get(_PUBLISHED_VARIABLE)
        logging.getLogger("werkzeug").setLevel(logging.WARNING)
        with _listen("0.0.0.0" if published else "127.0.0.1", int(published) if published else port) as listener:
            host, taken = listener.getsockname()
            self._server = make_server(host, taken, make_app(session, secret), threaded=True, fd=listener.fileno())
        self.url = f"http://127.0.0.1:{taken}/{secret}/"
        self._session, self._stop = session, threading.Event()
        self._checking = threading.Thread(target=self._check, daemon=True)

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.1,), daemon=True).start()
        self._checking.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._server.shutdown()
        self._checking.join()
        for dataset in self._session.datasets:
            dataset.survey.cache.close()

    def _check(self) -> None:
        for dataset in self._session.datasets:
            dataset.check(self._stop)


def _listen(host: str, port: int | None) -> socket.socket:
    try:
        return socket.create_server((host, USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(host, 0)
        raise SettingsError(f"Port {port} cannot be used: {error.strerror}.", "Choose another --port.") from error

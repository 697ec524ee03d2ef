"""The labelling page's server. It answers only its own page, on this machine."""

import logging
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path

from flask import Flask, Response, abort, jsonify, request
from flask.typing import ResponseReturnValue
from werkzeug.serving import make_server

from semiseg import IGNORE
from semiseg.clicks import views
from semiseg.clicks.learner import Place
from semiseg.clicks.session import Session
from semiseg.datasets.names import IGNORE_LABEL
from semiseg.datasets.points import Point
from semiseg.errors import UserError
from semiseg.io.files import JsonObject
from semiseg.io.images import read_header
from semiseg.io.pictures import PALETTE

HOST = "127.0.0.1"
LARGEST_REQUEST = 2**16
LARGEST_REACH = 4096
MOST_REVIEWED = 500
log = logging.getLogger(__name__)


def make_app(session: Session, fit_command: str) -> Flask:
    """Make the application. Images are known to it by their number in the session, and never by a path."""
    app = Flask(__name__, static_folder=Path(__file__).with_name("page"), static_url_path="/page")
    app.config.update(TRUSTED_HOSTS=[HOST, "localhost"], MAX_CONTENT_LENGTH=LARGEST_REQUEST)
    number_of = {path: number for number, path in enumerate(session.images)}

    def path_of(number: object) -> str:
        if not isinstance(number, int) or not 0 <= number < len(session.images):
            abort(404)
        return session.images[number]

    @cache
    def size_of(path: str) -> tuple[int, int]:
        return read_header(session.source.root / path).size

    def described(place: Place) -> JsonObject:
        path, x, y = place
        height, width = size_of(path)
        image = {"image": number_of[path], "path": path, "width": width, "height": height}
        return image | {"x": x, "y": y, "held_out": path in session.learner.held_out}

    def state() -> Response:
        answers = session.answers
        counts = Counter(map(answers.index_of, answers.points))
        classes = [
            {"name": name, "count": counts[index], "colour": f"#{bytes(PALETTE[index]).hex()}"}
            for index, name in enumerate(answers.classes)
        ]
        return jsonify(
            questions=[described(place) for place in session.upcoming(2)],
            classes=classes,
            answers=len(answers.points),
            unsure=counts[IGNORE],
            scores=session.history,
            scored_points=session.fit.score.points if session.fit.score else 0,
            has_model=session.fit.model is not None,
            model=session.fits,
            encoded=len(session.learner.candidates),
            images=len(session.images),
            is_encoding=session.is_encoding,
            is_outdated=session.is_outdated,
            command=fit_command,
        )

    def changing(change: Callable[[], object]) -> Response:
        with session.lock:
            change()
            return state()

    def field(name: str) -> object:
        body = request.get_json()
        return body.get(name) if isinstance(body, dict) else abort(400)

    @app.before_request
    def refuse_other_sites() -> None:
        site = request.headers.get("Sec-Fetch-Site", "none")
        is_own_origin = request.origin in (None, request.host_url.rstrip("/"))
        if site not in ("none", "same-origin") or not is_own_origin:
            abort(403)

    @app.after_request
    def confine(response: Response) -> Response:
        response.headers["Content-Security-Policy"] = "default-src 'self'; frame-ancestors 'none'"
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers["Cross-Origin-Resource-Policy"] = "same-origin"
        return response

    @app.errorhandler(UserError)
    @app.errorhandler(OSError)
    def explain(error: Exception) -> ResponseReturnValue:
        return jsonify(error=str(error)), 400

    @app.get("/")
    def page() -> Response:
        return app.send_static_file("index.html")

    @app.get("/favicon.ico")
    def no_icon() -> ResponseReturnValue:
        return "", 204

    @app.get("/api/state")
    def get_state() -> Response:
        return changing(lambda: None)

    @app.post("/api/answer")
    def answer() -> Response:
        path, x, y, name = path_of(field("image")), field("x"), field("y"), field("name")
        height, width = size_of(path)
        if not (isinstance(x, int) and isinstance(y, int) and 0 <= x < width and 0 <= y < height):
            abort(400)

        def record() -> None:
            asked = {*session.upcoming(1), *(point[:3] for point in session.answers.points)}
            if path in session.learner.held_out and (path, x, y) not in asked:
                raise UserError(
                    "This image is kept for the score, so only its random points can be answered."
                )
            session.answers.record(Point(path, x, y, IGNORE_LABEL if name is None else str(name)))

        return changing(record)

    @app.post("/api/undo")
    def undo() -> Response:
        request.get_json()  # Another site's form cannot send JSON.
        return changing(session.undo)

    @app.post("/api/classes")
    def change_classes() -> Response:
        old, name = field("old"), str(field("name") or "")
        if old is None:
            return changing(lambda: session.answers.add_class(name))
        return changing(lambda: session.answers.rename_class(str(old), name))

    @app.get("/api/review")
    def review() -> Response:
        with session.lock:
            doubts = session.fit.doubts
            latest_first = [point for point in reversed(session.answers.points) if point.path in number_of]
        points = sorted(latest_first, key=lambda point: -doubts.get((point.path, point.x, point.y), 0))
        return jsonify(
            [
                described((point.path, point.x, point.y))
                | {"name": None if point.name == IGNORE_LABEL else point.name}
                for point in points[:MOST_REVIEWED]
            ]
        )

    @app.get("/api/images/<int:number>")
    def image(number: int) -> Response:
        height, width = size_of(path := path_of(number))
        return jsonify(described((path, width // 2, height // 2)))

    def picture(content: bytes, kind: str, seconds: int) -> Response:
        return Response(content, mimetype=kind, headers={"Cache-Control": f"private, max-age={seconds}"})

    @app.get("/images/<int:number>/whole")
    def whole(number: int) -> Response:
        return picture(views.whole_view(session.source.root / path_of(number)), "image/jpeg", seconds=600)

    @app.get("/images/<int:number>/close/<int:x>/<int:y>/<int:reach>")
    def close(number: int, x: int, y: int, reach: int) -> Response:
        height, width = size_of(path := path_of(number))
        if x >= width or y >= height or reach > LARGEST_REACH:
            abort(400)
        return picture(views.close_view(session.source.root / path, x, y, reach), "image/jpeg", seconds=600)

    @app.get("/images/<int:number>/prediction")
    def prediction(number: int) -> Response:
        with session.lock:
            model, classes = session.fit.model, session.fitted_classes
        if model is None:
            abort(404)
        (whitening, probe), grid = model, session.source.grid(path_of(number))
        labels = probe.segment(whitening(grid.tokens), grid.image)
        return picture(views.prediction_view(labels.numpy(), classes), "image/png", seconds=0)

    return app


def serve(session: Session, port: int, fit_command: str) -> None:
    """Serve the page until Ctrl-C, and meanwhile do the session's slow work."""
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise UserError(f"Cannot listen on port {port}: {error.strerror}. Give another --port.") from error
    with listener:
        port = listener.getsockname()[1]
        server = make_server(HOST, port, make_app(session, fit_command), threaded=True, fd=listener.fileno())
    threading.Thread(target=server.serve_forever, daemon=True).start()
    log.info(f"Open http://{HOST}:{port}/ in your browser. Ctrl-C stops, and every answer is already saved.")
    try:
        while True:
            if not session.work():
                time.sleep(0.05)
    except KeyboardInterrupt:
        pass
    finally:
        server.shutdown()

"""W&B's real client, online, against a stand-in server on loopback."""

import gzip
import json
import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import pytorch_lightning as pl
import wandb
from wandb.sdk.lib.wbauth import write_netrc_auth

from tests import tiny


class StandIn(BaseHTTPRequestHandler):
    """Answers just enough for a run to start and to finish, and keeps what is streamed for each."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        answer = {}
        if self.server.is_down:
            self.send_error(503)
            return
        if self.path.endswith("/file_stream"):
            self.server.streams.setdefault(self.path.split("/")[-2], []).append(request)
        elif request["query"].split()[1].startswith("CreateArtifact"):
            answer["errors"] = [{"message": "Tables are not stored here."}]
        else:
            name = (request.get("variables") or {}).get("name")
            run = {"id": "0", "name": name, "project": {"name": "semiseg", "entity": {"name": "team"}}}
            answer["data"] = {
                "viewer": {"entity": "team"},
                "upsertBucket": {"bucket": run},
                "createRunFiles": {"files": []},
                "project": None,
            }
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), StandIn)
    server.streams, server.is_down = {}, False
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    wandb.teardown()
    for name in ("WANDB_MODE", "WANDB_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("WANDB_BASE_URL", address)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    write_netrc_auth(host=address, api_key="a" * 40)  # As `wandb login` does.
    yield server
    server.is_down = False
    wandb.teardown()
    server.shutdown()


@pytest.fixture
def streams(server):
    return server.streams


def test_after_login_a_preempted_run_says_so_and_goes_on_online(
    tmp_path, scenes, streams, monkeypatch, capsys
):
    def stop_at_two(self, trainer, *_):
        if trainer.global_step == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    options = ["fit", *tiny.config(tmp_path / "run", "Supervised", scenes), "--config=wandb"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(pl.Callback, "on_train_batch_start", stop_at_two)
        tiny.run(*options)
    (stream,) = streams.values()
    assert any(each.get("preempting") for each in stream) and "Traceback" not in capsys.readouterr().err
    tiny.run(*options)
    assert len(streams) == 1 and stream[-1]["exitcode"] == 0 and "test/miou" in json.dumps(stream)


def test_each_trial_of_a_sweep_has_its_own_folder(tmp_path, scenes, streams, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    for trial, lr in {"first": 0.01, "second": 0.02}.items():
        monkeypatch.setenv("WANDB_RUN_ID", trial)
        tiny.run("fit", *tiny.config(tmp_path / "run", "Supervised", scenes, {"lr": lr}), "--config=wandb")
        wandb.teardown()
        assert tiny.read(tmp_path / "run" / trial / "metrics.json")["finished"]
    assert streams.keys() == {"first", "second"}


@pytest.mark.parametrize("from_the_start", [False, True])
def test_an_outage_loses_no_training(tmp_path, scenes, server, monkeypatch, capsys, from_the_start):
    server.is_down = from_the_start
    monkeypatch.setattr(pl.Callback, "on_train_batch_start", lambda *_: setattr(server, "is_down", True))
    monkeypatch.setattr("semiseg.callbacks.wandb_run.TABLE_SECONDS", 0.5)
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "1")
    if from_the_start:
        monkeypatch.setenv("WANDB_INIT_TIMEOUT", "3")
    options = tiny.config(tmp_path / "run", "Supervised", scenes, trainer={"val_check_interval": 2})
    tiny.run("fit", *options, "--config=wandb")
    assert tiny.read(tmp_path / "run/metrics.json")["finished"]
    assert [*tiny.history(tmp_path / "run")["loss/total"]] == [1, 2, 3, 4]
    assert any(b"test/miou" in path.read_bytes() for path in tmp_path.glob("run/wandb/*/*.wandb"))
    assert ("wandb sync" in capsys.readouterr().err) or not from_the_start

"""The page's server, without a browser."""

import pytest

import semiseg
from semiseg.clicks.server import make_app
from semiseg.datasets.points import read_points


@pytest.fixture
def session(tmp_path, bare, monkeypatch):
    sessions = []
    monkeypatch.setattr("semiseg.workflows.label.serve", lambda session, *_, **__: sessions.append(session))
    semiseg.label(
        data={"root": bare, "working_size": None}, run_dir=tmp_path / "run", encoder="test_vit", weights=False
    )
    while sessions[0].work():
        pass
    return sessions[0]


@pytest.fixture
def client(session):
    client = make_app(session, "the command").test_client()
    for name in ("left", "right"):
        client.post("/api/classes", json={"name": name})
    return client


def answer(client, name):
    (question, _) = client.get("/api/state").json["questions"]
    assert client.post("/api/answer", json=question | {"name": name}).status_code == 200
    return question


def test_other_hosts_and_sites_are_refused(client, session):
    answer(client, "left")
    assert client.get("/api/state", headers={"Host": "photos.example"}).status_code == 400
    assert client.get("/images/0/whole", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    assert client.post("/api/undo", json={}, headers={"Origin": "http://localhost:1"}).status_code == 403
    assert client.post("/api/undo", data={"a": "form"}).status_code == 415
    assert len(read_points(session.run.points)) == 1


def test_only_the_datasets_images_and_pixels_are_taken(client):
    assert (
        client.get("/images/23/whole").status_code == client.get("/images/0/close/0/95/40").status_code == 200
    )
    assert client.get("/images/24/whole").status_code == client.get("/page/../server.py").status_code == 404
    for wrong in ({"x": 128}, {"y": -1}, {"name": "unknown"}, {"x": "1"}):
        assert (
            client.post("/api/answer", json={"image": 0, "x": 1, "y": 1, "name": "left"} | wrong).status_code
            == 400
        )


def test_a_second_tab_replaces_an_answer_and_loses_none(client, session):
    first = answer(client, "left")
    answer(client, None)
    client.post("/api/answer", json=first | {"name": "right"})
    assert [point.name for point in read_points(session.run.points)] == ["__ignore__", "right"]


def test_a_chosen_point_on_a_held_out_image_is_refused(client, session):
    point = {"image": session.images.index(session.held_out[0]), "x": 1, "y": 1, "name": "left"}
    assert "kept for the score" in client.post("/api/answer", json=point).json["error"]


def test_classes_are_renamed_and_merged_on_disk(client, session):
    for name in ("left", "right"):
        answer(client, name)
    client.post("/api/classes", json={"old": "left", "name": "=west"})
    assert [point.name for point in read_points(session.run.points)] == ["=west", "right"]
    classes = client.post("/api/classes", json={"old": "=west", "name": "Right"}).json["classes"]
    assert [(each["name"], each["count"]) for each in classes] == [("right", 2)]
    assert {point.name for point in read_points(session.run.points)} == {"right"}


def test_a_wrong_answer_comes_first_in_the_review(client, session):
    images = [number for number, path in enumerate(session.images) if path not in session.held_out]
    for number in images:
        for y, name in ((3, "left"), (92, "right")):
            client.post("/api/answer", json={"image": number, "x": 3, "y": y, "name": name})
    client.post("/api/answer", json={"image": images[5], "x": 3, "y": 3, "name": "right"})
    answer(client, None)
    session.refit()
    first = client.get("/api/review").json[0]
    assert (first["image"], first["y"]) == (images[5], 3)

"""`serve`, in a process of its own, on loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection

import pytest
import requests
from fastapi.testclient import TestClient

from edge_rec import Recommender
from edge_rec.prompts.lookup import Lookup
from edge_rec.runtime.requests import LONGEST_REQUEST, RequestHandler
from edge_rec.runtime.server import new_app


@contextmanager
def server(path, *flags):
    command = [
        sys.executable,
        "-m",
        "edge_rec",
        "serve",
        path,
        "--port",
        "0",
        "--threads",
        "1",
        *flags,
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://127.0.0.1:\d+", process.stderr.readline())[0], process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def url(codes_gguf):
    with server(codes_gguf, "--max-k", "20") as (address, _):
        yield address


def test_it_answers_as_recommend_does_and_describes_itself(cli, url, codes_gguf):
    found = requests.post(
        f"{url}/recommend", json={"id": 7, "history": ["3", "Helo"], "k": 4}
    ).json()
    assert found == {"id": 7, **cli("recommend", codes_gguf, "3", "Helo", "-k", 4, "--json").json}
    assert requests.get(f"{url}/health").json() == {"status": "ok"}
    described = requests.get(f"{url}/openapi.json").json()
    assert (
        described["components"]["schemas"]["RecommendAnswer"]["properties"].keys() == found.keys()
    )


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "JSON"),
        (b"\xff", "UTF-8"),
        (b"{}", "history"),
        (b'{"history": [], "k": 21}', "at most 20"),
        (b"[" * 10**5, "JSON"),
    ],
    ids=range(5),
)
def test_a_bad_request_gets_400(url, body, cause):
    answer = requests.post(f"{url}/recommend", data=body)
    assert answer.status_code == 400 and cause in answer.json()["error"]


def test_a_long_body_is_refused_before_it_is_read(url):
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as connection:
        connection.sendall(
            b"POST /recommend HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n"
            % (LONGEST_REQUEST + 1)
        )
        assert b" 413 " in connection.recv(100)


def test_a_full_queue_gets_503_and_sigterm_lets_the_request_under_way_finish(codes_gguf):
    slow, refused = json.dumps({"history": ["3"] * 500_000}), threading.Event()
    with server(codes_gguf, "--queue", "0") as (url, process), ThreadPoolExecutor(4) as clients:

        def ask(_):
            status = requests.post(f"{url}/recommend", data=slow).status_code
            if status == 503:
                refused.set()
            return status

        statuses = clients.map(ask, range(2))
        assert refused.wait(60)
        process.send_signal(signal.SIGTERM)
        assert sorted(statuses) == [200, 503]
        assert (process.wait(30), process.stderr.read()) == (0, "")


def test_a_burst_of_short_requests_fills_the_queue_too(codes_gguf):
    with server(codes_gguf, "--queue", "1") as (url, process):
        clients = [HTTPConnection(url.removeprefix("http://")) for _ in range(4)]
        for client in clients:
            client.request("GET", "/health")
            client.getresponse().read()
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        for client in clients:
            client.request("POST", "/recommend", b'["3"]')
        process.send_signal(signal.SIGCONT)
        assert sorted(client.getresponse().status for client in clients) == [200, 200, 503, 503]


def test_a_port_in_use_is_named(cli, url, codes_gguf):
    assert cli("serve", codes_gguf, "--port", url.rpartition(":")[2]).refused(
        "Cannot listen", "--port"
    )


def test_standing_lists_are_looked_up_once(codes_gguf, monkeypatch):
    asked, find = [], Lookup.find
    monkeypatch.setattr(Lookup, "find", lambda self, name: asked.append(name) or find(self, name))
    with Recommender(codes_gguf) as recommender:
        handler = RequestHandler(
            recommender, k=5, exclude_seen=False, allowed=["1", "2", "3", "x"], excluded=["1"]
        )
        first, second = (
            handler.answer({"history": ["9"], "excluded": more}) for more in (["2"], [])
        )
    assert [sorted(item["id"] for item in a["items"]) for a in (first, second)] == [
        ["3"],
        ["2", "3"],
    ]
    assert asked.count("x") == 1 and second["unknown"][0]["name"] == "x"


def test_an_overwritten_model_gets_500_and_fails_the_health_check(
    codes_gguf, tmp_path, monkeypatch
):
    monkeypatch.setattr("edge_rec.runtime.files.pinned.LARGEST_COPIED", 0)
    (path := tmp_path / "m.gguf").write_bytes(codes_gguf.read_bytes())
    with Recommender(path) as recommender, ThreadPoolExecutor(1) as model:
        handler = RequestHandler(recommender, k=5, exclude_seen=False, allowed=None, excluded=[])
        client = TestClient(new_app(handler, model, 1))

        def statuses():
            good, bad = (client.post("/recommend", json=body) for body in (["3"], {}))
            return good.status_code, bad.status_code, client.get("/health").status_code

        assert statuses() == (200, 400, 200)
        os.utime(path, (0, 0))
        assert statuses() == (500, 400, 500)

"""`serve`, in a process of its own, on loopback."""

import hashlib
import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from select import select

import pytest
import requests
import uvicorn
from fastapi.testclient import TestClient

from edge_rec import Recommender
from edge_rec.lists.lookup import Lookup
from edge_rec.runtime import connections
from edge_rec.runtime.requests import LONGEST_REQUEST, MOST_NAMES, RequestHandler
from edge_rec.runtime.server import new_app
from tests.support.processes import server


@pytest.fixture(scope="module")
def url(codes_gguf):
    with server(codes_gguf, "--max-k", "20") as (address, _):
        yield address


def test_it_answers_as_recommend_does_and_describes_itself(cli, url, codes_gguf):
    found = requests.post(
        f"{url}/recommend", json={"id": 7, "history": ["3", "Helo"], "k": 4}
    ).json()
    assert found == {"id": 7, **cli("recommend", codes_gguf, "3", "Helo", "-k", 4, "--json").json}
    sha256 = hashlib.sha256(codes_gguf.read_bytes()).hexdigest()
    health = requests.get(f"{url}/health").json()
    assert health == {"status": "ok", "model": "codes.gguf", "sha256": sha256}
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
        (b"[" * 10**4, "JSON"),
        (b"[" + b'"x",' * (LONGEST_REQUEST // 4 - 2) + b'"x"]', f"limit of {MOST_NAMES:,}"),
        (b"[" + b"{}," * 10**6 + b"{}]", f"limit of {MOST_NAMES:,}"),
    ],
    ids=range(7),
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
    slow, refused = json.dumps({"history": ["3", "no such item"] * 50_000}), threading.Event()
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


def test_names_are_counted_whatever_they_hold_and_a_long_one_is_not_echoed(url):
    history = ["a, [b]," * MOST_NAMES, "3"]
    answer = requests.post(f"{url}/recommend", json=history)
    assert answer.json()["items"] and len(answer.content) < 5000


HEAD = b"POST /recommend HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n"


def stall(clients, port, sent):
    client = clients.enter_context(socket.create_connection(("127.0.0.1", port), 60))
    client.sendall(sent)
    return client


@contextmanager
def server_in_a_thread(path):
    with (
        Recommender(path, threads=1) as recommender,
        ThreadPoolExecutor(2) as threads,
        socket.create_server(("127.0.0.1", 0)) as listener,
        ExitStack() as clients,
    ):
        handler = RequestHandler(recommender, k=5, exclude_seen=False, allowed=None, excluded=[])
        app, http = new_app(handler, threads, 4), connections.TimedConnection
        running = uvicorn.Server(uvicorn.Config(app, http=http, ws="none", log_config=None))
        clients.callback(threads.submit(running.run, [listener]).result)
        clients.callback(setattr, running, "should_exit", True)
        yield listener.getsockname()[1], clients


def test_a_client_that_stalls_anywhere_is_timed_out(codes_gguf, monkeypatch):
    monkeypatch.setattr(connections, "SECONDS_TO_SEND", 0.5)
    with server_in_a_thread(codes_gguf) as (port, clients):
        stalled = [stall(clients, port, sent) for sent in (b"", HEAD[:30], HEAD % 9 + b"[")]
        assert [client.recv(12) for client in stalled] == [b"", *[b"HTTP/1.1 408"] * 2]


def test_stalled_uploads_hold_bounded_memory_and_block_no_short_request(codes_gguf, monkeypatch):
    monkeypatch.setattr("edge_rec.runtime.server._MOST_HELD", 50_000)
    with server_in_a_thread(codes_gguf) as (port, clients):
        uploads = [stall(clients, port, HEAD % 10**6 + bytes(30_000)) for _ in range(2)]
        assert select(uploads, [], [], 60)[0][0].recv(12) == b"HTTP/1.1 503"
        assert stall(clients, port, HEAD % 5 + b'["3"]').recv(12) == b"HTTP/1.1 200"


def test_sigterm_with_stalled_clients_is_a_clean_stop(codes_gguf):
    with server(codes_gguf) as (url, process), ExitStack() as clients:
        for sent in (b"", HEAD[:30], HEAD % 9 + b"[") * 30:
            stall(clients, int(url.rpartition(":")[2]), sent)
        requests.get(f"{url}/health")
        process.send_signal(signal.SIGTERM)
        assert (process.wait(30), process.stderr.read()) == (0, "")


@pytest.mark.parametrize("flag", ["--exclude", "--allow"])
def test_a_list_that_names_no_item_is_refused(cli, codes_gguf, tmp_path, flag):
    (tmp_path / "l").write_text("sku\nA-3\nA-4\n")
    assert cli("serve", codes_gguf, "--port", 0, flag, tmp_path / "l").refused("No line", "'sku'")


def test_a_list_may_come_from_a_spreadsheet(cli, codes_gguf, tmp_path):
    (tmp_path / "l").write_text('id,title\n"1"\n2.0\n3;;\n4,Halo\nHalo II\n,,\n6,7\n')
    answer = cli("recommend", codes_gguf, "9", "--allow", tmp_path / "l", "--threads", 1, "--json")
    assert sorted(item["id"] for item in answer.json["items"]) == ["1", "2", "3", "4", "5"]
    assert [each["name"] for each in answer.json["unknown"]] == ["id,title", "6,7"]

"""`eval URL`, on loopback: against the server of llama-cpp-python, and one that fails."""

import json
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from llama_cpp import Llama

from edge_rec.evaluate.runs import read_run
from edge_rec.runtime.search.free_text import LIST_REQUEST

KEY = "sk-not-a-real-key"


def test_a_real_server_writes_what_llama_cpp_writes(
    cli, titles_gguf, dataset, data, tmp_path, monkeypatch
):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    flags = ["--model", titles_gguf, "--model_alias", "tiny", "--host", "127.0.0.1", "--port", port]
    flags += [
        "--api_key",
        KEY,
        "--chat_format",
        "chatml",
        "--n_threads",
        "1",
        "--n_threads_batch",
        "1",
        "--verbose",
        "false",
    ]
    command = [sys.executable, "-m", "llama_cpp.server", *flags]
    arguments = (
        "eval",
        f"http://127.0.0.1:{port}",
        "--data",
        data,
        "--out",
        tmp_path,
        "--users",
        1,
        "--list-tokens",
        8,
    )
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            assert any("running on" in line for line in server.stderr)
            monkeypatch.delenv("OPENAI_API_KEY", raising=False)
            assert cli(*arguments).refused("401", "OPENAI_API_KEY")
            monkeypatch.setenv("OPENAI_API_KEY", KEY)
            summary = cli(*arguments, "--json").json
        finally:
            server.kill()
    assert (summary["model"], summary["protocol"]["search"]) == (
        f"tiny at http://127.0.0.1:{port}/v1",
        "list",
    )
    [line] = read_run(tmp_path).lines.values()
    history = "\n".join(dataset.titles[item] for item in line["recent"])
    messages = [{"role": "user", "content": (LIST_REQUEST % 10).replace("{history}", history, 1)}]
    stock = Llama(
        str(titles_gguf),
        n_ctx=2048,
        chat_format="chatml",
        n_threads=1,
        n_threads_batch=1,
        verbose=False,
    )
    written = stock.create_chat_completion(
        messages, temperature=0, max_tokens=8, repeat_penalty=1.1
    )
    assert line["text"] == written["choices"][0]["message"]["content"]
    assert not any(KEY in file.read_text() for file in tmp_path.iterdir())


@pytest.fixture
def scripted():
    """A server's URL, and its answers' statuses. Once they run out, it answers 200."""
    script = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            status = script.pop(0) if script else 200
            if status == "silent":
                return time.sleep(1)
            body = json.dumps({"choices": [{"message": {"content": "1. Halo 2\n2. Nothing"}}]})
            self.send_response(status)
            self.end_headers()
            self.wfile.write(
                (body if status == 200 else str(self.headers["Authorization"])).encode()
            )
            return None

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", script
        server.shutdown()


def test_it_retries_gives_up_without_showing_the_key_and_resumes(
    cli, scripted, data, tmp_path, monkeypatch
):
    url, script = scripted
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    (netrc := tmp_path.parent / "netrc").write_text("default login someone password other")
    monkeypatch.setenv("NETRC", str(netrc))
    arguments = (
        "eval",
        url,
        "--model",
        "m",
        "--data",
        data,
        "--out",
        tmp_path,
        "--users",
        4,
        "--timeout",
        0.5,
    )
    script += [200, 503, 200, "silent", 200, 400]
    stopped = cli(*arguments)
    assert stopped.refused("answered 400", "***") and KEY not in stopped.err
    resumed = cli(*arguments, "--json")
    assert "after 2 of 4 users" in resumed.err and resumed.json["parse"]["exact"] == 0.5
    assert [line["items"] for line in read_run(tmp_path).lines.values()] == [["5"]] * 4


def test_what_an_endpoint_cannot_do_is_refused(cli, scripted, data, tmp_path):
    url, flags = scripted[0], ("--data", data, "--out", tmp_path)
    assert cli("eval", url, *flags, "--search", "beam").refused("list in free text")
    assert cli("eval", url.replace("//", "//me:secret@"), *flags).refused("takes no key")
    assert cli("eval", url, *flags).refused("answered 501")

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class GatedEngine(ThreadingHTTPServer):
    """A plain OpenAI engine. A stream for the prompt "hold" stays open until `gate` is set."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.gate = threading.Event()
        url = f"http://127.0.0.1:{self.server_port}"
        self.config = {"replicas": [{"url": url, "name": "a1", "engine": "openai"}]}

    def handle_error(self, request, client_address):
        """These tests kill the gateway in the middle of its requests."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/v1/models" else 404)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(b'{"object": "list", "data": [{"id": "m", "object": "model"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self._event({"index": 0, "delta": {"content": "Hello"}, "finish_reason": None})
        if body["messages"][0]["content"] == "hold":
            self.server.gate.wait()
        self._event({"index": 0, "delta": {}, "finish_reason": "stop"})
        self.wfile.write(b"data: [DONE]\n\n")

    def _event(self, choice):
        self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def engine():
    with GatedEngine() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.gate.set()
        server.shutdown()

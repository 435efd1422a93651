"""An OpenAI-compatible server whose replies a test scripts, for the faults that a real one does not show."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1  # one packet for each answer

    def handle(self):
        with suppress(ConnectionError):  # the client has given up
            super().handle()

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.key = self.headers["Authorization"]
        self.send(*(self.server.answer(request) if self.path == "/v1/chat/completions" else (404, "Not here")))

    def do_GET(self):
        self.send(*((200, {"data": [{"id": "tuned"}]}) if self.path == "/v1/models" else (404, "Not here")))

    def send(self, status, value, headers=()):
        if status is None:
            self.close_connection = True
            return
        body = json.dumps(value).encode()
        self.send_response(status)
        for name, text in {"Content-Length": str(len(body)), **dict(headers)}.items():
            self.send_header(name, text)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def chat_server():
    """Set its `answer` to a function from a request to a status, a body and any headers. Status None hangs up."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def says(*calls, content=None, finish="stop"):
    message = {"role": "assistant", "content": content, "tool_calls": list(calls)}
    return 200, {"choices": [{"message": message, "finish_reason": finish}]}


def refuses(status, words, **headers):
    return status, {"error": {"message": words}}, {name.replace("_", "-"): text for name, text in headers.items()}

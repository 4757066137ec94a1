"""A loopback server that speaks every dialect, and misbehaves on request."""

import json
import threading
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

import server_validation_rules
from fake_models import FakeModel

DEFAULT_CHAT_REPLY = "Hello! How can I help you today?"


class Request(NamedTuple):
    path: str
    headers: dict
    body: dict
    time: float


class MockServer(ThreadingHTTPServer):
    """`faults` are called, one for each request, in place of an answer; `fault` for all."""

    request_queue_size = 128

    def __init__(self, **models):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models, self.requests = models, []
        self.faults, self.fault = deque(), None
        # Likewise for GET requests, which are not in `requests`.
        self.get_faults = deque()
        self.latency, self.echo, self.strip, self.prefill = 0, False, False, True
        # Which of a user's messages get the model's own text, and what replies call the model.
        self.should_continue, self.served_names = lambda _: False, {}
        self.logprobs, self.should_reject, self.rejection_status = False, lambda _: False, 400
        # The real server that it is as strict as, the models that it lists, and its token counter.
        self.server_type, self.listed_models, self.count_tokens = "", ["default"], None
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def format_address(self, dialect="vllm", name="default"):
        return f"{dialect}:{name}@{self.url}"

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose in these tests."""

    def build_reply(self, url, body):
        name = body.get("model") or parse_qs(url.query).get("model", ["default"])[0]
        last = body.get("messages", [None])[-1]
        if turns := body.get("contents"):
            name = url.path.rpartition("/")[2].partition(":")[0]
            role = turns[-1]["role"].replace("model", "assistant")
            last = {"role": role, "content": turns[-1]["parts"][0]["text"]}
        model = self.models.get(name) or FakeModel(name)
        if last:
            prompt = last["content"]
            text = (
                model(prompt)
                if self.prefill and last["role"] == "assistant"
                else DEFAULT_CHAT_REPLY
            )
            text = (
                model(prompt) if self.should_continue(prompt) and last["role"] == "user" else text
            )
        else:
            prompt = next(body[key] for key in ("prompt", "inputs", "input") if key in body)
            text = model(prompt)
        repeats = self.server_type == "mistral" and last and last.get("prefix")
        text = prompt + text if self.echo or repeats or url.path == "/query" else text
        text = text.lstrip() if self.strip else text
        choice = {"finish_reason": "length"}
        if body.get("echo"):
            choice["logprobs"] = model.build_logprobs(prompt)
        elif body.get("logprobs") and self.logprobs:
            choice["logprobs"] = model.build_logprobs(prompt + text, len(prompt))
        counts = {"total_tokens": 9} | (
            {"prompt_tokens": self.count_tokens(prompt)} if self.count_tokens else {}
        )
        usage = {"usage": counts, "model": self.served_names.get(name, name)}
        chat = usage | {"choices": [choice | {"message": {"content": text}}]}
        if url.path.endswith(":generateContent"):
            return {"candidates": [{"content": {"parts": [{"text": text}]}}], "modelVersion": name}
        if url.path.endswith("/completions"):
            return chat if "/chat/" in url.path else usage | {"choices": [choice | {"text": text}]}
        return {
            "/v1/messages": {"content": [{"type": "text", "text": text}], "model": name},
            "/api/generate": {"response": text, "done": True},
            "/api/chat": {"message": {"content": text}, "done": True},
            "/generate": {"generated_text": text},
            "/": [{"generated_text": text}],
            "/query": {"status": "success", "result": {"generated_text": text}},
            "/own": {"out": [{"words": text}]},
        }.get(url.path)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append(Request(self.path, dict(self.headers), body, time.monotonic()))
        try:
            fault = server.faults.popleft()
        except IndexError:
            fault = server.fault
        if fault:
            return fault(self)
        if refusal := server_validation_rules.find_rejection(
            server.server_type, urlsplit(self.path).path, body
        ):
            return self.send_reply(*refusal)
        if refused := server.should_reject(body):
            error = "unsupported value" if refused is True else refused
            return self.send_reply(server.rejection_status, {"error": error})
        time.sleep(server.latency)
        answer = server.build_reply(urlsplit(self.path), body)
        self.send_reply(*((200, answer) if answer else (404, {"error": "no such route"})))

    def do_GET(self):
        if self.server.get_faults and (fault := self.server.get_faults.popleft()):
            return fault(self)
        found = server_validation_rules.build_model_listing(
            self.server.server_type, self.path, self.server.listed_models
        )
        self.send_reply(*((200, found) if found else (404, {"error": "no such route"})))

    def send_reply(self, status, body, headers=()):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | dict(headers)).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def respond_with(status, body, headers=()):
    return lambda handler: handler.send_reply(status, body, headers)


def stream_events(*payloads):
    """Return a fault that replies with one server-sent event for each payload."""
    lines = (payload if isinstance(payload, str) else json.dumps(payload) for payload in payloads)
    content = "".join(f"data: {line}\n\n" for line in lines).encode()
    return respond_with(200, content, {"Content-Type": "text/event-stream"})


def stall_response(handler):
    """Drip bytes for ever, which defeats a time-out that covers each read alone."""
    handler.send_reply(200, b"", {"Content-Length": 10**6})
    while not handler.server.closing.wait(0.02):
        handler.wfile.write(b" ")


def truncate_response(handler):
    handler.send_reply(200, b'{"choi', {"Content-Length": 500})
    handler.close_connection = True

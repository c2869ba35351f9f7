"""An OpenAI-compatible mock server on loopback whose timing is known, so that a measurement of it can be checked.

    with TimedServer(tokens_per_second=50, ttft_seconds=0.1, slots=4) as server:
        ...  # server.url is http://127.0.0.1:PORT

A request waits for a free slot, in order of arrival. Token `n`, counted from 0, is then ready after
`ttft_seconds + n / tokens_per_second`, and a chunk is sent when its last token is ready. An answer is as long as the
request's `max_completion_tokens` or `max_tokens`. A prompt has one token for each word.
"""

import json
import threading
import time
from collections import deque
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WORD = " the"
"""One token in the usual tokenizers, so that a client's own count agrees with the usage block."""


@dataclass
class TimedServer:
    tokens_per_second: float = 50
    ttft_seconds: float = 0.1
    slots: int = 1024
    tokens_per_chunk: int = 1
    usage: bool = True
    """Whether a stream that asks for the usage block gets it."""
    hangs_up_after: float | None = None
    """The seconds after a stream at which it closes the connection unannounced, as llama.cpp does behind a tunnel."""
    metrics: bool = False
    """Whether `/metrics` gives its queue and its busy slots, under vLLM's names."""
    api_key: str | None = None
    api_key_header: str | None = None
    """The header that holds the key alone, in place of a bearer token."""
    api_path: str = "/v1"
    query: str = ""
    """What every URL must end in, with its `?`."""
    tls: object = None
    """An `ssl.SSLContext`, to serve HTTPS."""
    intercept: object = None
    """Gets each request's handler, and returns True if it has answered."""
    model: str = "timed/model"
    context_length: int = 32768
    default_tokens: int = 16
    requests: list[dict] = field(default_factory=list)
    """The body of each chat completion that was accepted."""
    output_tokens: int = 0
    """The total of all answers that were sent in full."""

    def request_seconds(self, tokens):
        """How long an answer of this length holds its slot."""
        return self.ttft_seconds + (tokens - 1) / self.tokens_per_second

    def answer(self, body):
        """The text of each token. Override this to script the answers."""
        return [WORD] * (body.get("max_completion_tokens") or body.get("max_tokens") or self.default_tokens)

    def finish_reason(self, body, tokens):
        return "length"

    def __enter__(self):
        self._lock, self._busy, self._waiting = threading.Lock(), 0, deque()
        self._http = _Http(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        if self.tls:
            self._http.socket = self.tls.wrap_socket(self._http.socket, server_side=True)
        self.url = f"{'https' if self.tls else 'http'}://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    @contextmanager
    def slot(self):
        turn = threading.Event()
        with self._lock:
            if self._busy < self.slots:
                self._busy += 1
                turn.set()
            else:
                self._waiting.append(turn)
        turn.wait()
        try:
            yield
        finally:
            with self._lock:
                if self._waiting:
                    self._waiting.popleft().set()
                else:
                    self._busy -= 1

    def metrics_page(self):
        with self._lock:
            return f"vllm:num_requests_running {self._busy}\nvllm:num_requests_waiting {len(self._waiting)}\n"

    def count(self, tokens):
        with self._lock:
            self.output_tokens += tokens


class _Http(ThreadingHTTPServer):
    request_queue_size = 1024


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):  # A client that is cancelled hangs up in mid-stream.
            super().handle()

    def do_GET(self):
        owner = self.server.owner
        if owner.metrics and self.path == "/metrics":
            page = owner.metrics_page().encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(page)))
            self.end_headers()
            self.wfile.write(page)
        elif self._admitted("/models"):
            model = {"id": owner.model, "object": "model", "max_model_len": owner.context_length}
            self._send(200, {"object": "list", "data": [model]})

    def do_POST(self):
        owner = self.server.owner
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if not self._admitted("/chat/completions"):
            return
        if body.get("model") != owner.model:
            self._reject(404, f"The model `{body.get('model')}` does not exist.")
            return
        prompt, tokens = sum(_words(message.get("content")) for message in body["messages"]), owner.answer(body)
        if prompt + len(tokens) > owner.context_length:
            self._reject(400, f"This model's maximum context length is {owner.context_length} tokens.")
            return
        owner.requests.append(body)
        usage = {"prompt_tokens": prompt, "completion_tokens": len(tokens), "total_tokens": prompt + len(tokens)}
        (self._stream if body.get("stream") else self._complete)(body, tokens, usage)

    def _complete(self, body, tokens, usage):
        owner = self.server.owner
        with owner.slot():
            time.sleep(owner.request_seconds(len(tokens)))
        owner.count(len(tokens))
        choice = {"index": 0, "message": {"role": "assistant", "content": "".join(tokens)}, "finish_reason": "length"}
        self._send(200, self._envelope("chat.completion", choices=[choice], usage=usage))

    def _stream(self, body, tokens, usage):
        owner = self.server.owner
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        with owner.slot():
            began, ending = time.monotonic(), owner.finish_reason(body, tokens)
            for first in range(0, len(tokens), owner.tokens_per_chunk):
                end = min(first + owner.tokens_per_chunk, len(tokens))
                # Each deadline counts from the start, so that one late wake-up does not delay the rest.
                time.sleep(max(0, began + owner.request_seconds(end) - time.monotonic()))
                delta = {"content": "".join(tokens[first:end])} | ({} if first else {"role": "assistant"})
                choice = {"index": 0, "delta": delta, "finish_reason": ending if end == len(tokens) else None}
                self._event(json.dumps(self._envelope("chat.completion.chunk", choices=[choice])))
        owner.count(len(tokens))
        if owner.usage and (body.get("stream_options") or {}).get("include_usage"):
            self._event(json.dumps(self._envelope("chat.completion.chunk", choices=[], usage=usage)))
        self._event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")
        if owner.hangs_up_after is not None:
            time.sleep(owner.hangs_up_after)
            self.close_connection = True

    def _admitted(self, route):
        owner = self.server.owner
        if owner.intercept and owner.intercept(self):
            return False
        key, header, path = owner.api_key, owner.api_key_header, owner.api_path + route + owner.query
        if key and self.headers.get(header or "Authorization") != (key if header else f"Bearer {key}"):
            self._reject(401, "Incorrect API key provided.")
            return False
        if self.path != path:
            self._reject(404, f"There is no route {self.path}.")
        return self.path == path

    def _envelope(self, kind, **fields):
        return {"id": "chatcmpl-1", "object": kind, "created": 0, "model": self.server.owner.model, **fields}

    def _event(self, data):
        event = f"data: {data}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))

    def _reject(self, status, message):
        self._send(status, {"error": {"message": message, "type": "invalid_request_error", "code": status}})

    def _send(self, status, document):
        content = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


def _words(content):
    parts = content if isinstance(content, list) else [{"text": content}]
    return sum(len((part.get("text") or "").split()) for part in parts)

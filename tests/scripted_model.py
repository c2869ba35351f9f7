"""A scripted OpenAI-compatible model on loopback. It does everything right, except for the one `fault` it is given."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

MODEL = "scripted/model"
_CALL = {"id": "call_1", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Lisbon"}'}}
_THOUGHT = "The user wants a sum, so I add 17 and 25 and get 42."


@contextmanager
def scripted_model(fault=None, answer=None):
    """Yields the server, with its `url` and the `requests` it got. `answer` maps a prompt to a reply or a status."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False) as server:
        server.request_queue_size = 128
        server.server_bind()
        server.server_activate()
        server.fault, server.answer, server.requests, server.counter = fault, answer, [], count()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        models = {"object": "list", "data": [{"id": MODEL, "max_model_len": 4096}]}
        self._send(models, 200 if self.path == "/v1/models" else 404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        self.fault = self.server.fault
        if self.fault == "hangs up":
            return
        if self.fault == "echoes the key":
            self._send({"error": f"Incorrect key: {self.headers['Authorization']}"}, 401)
        elif self.path == "/v1/responses":
            self._respond()
        elif body.get("stream"):
            self._stream(body)
        else:
            self._complete(body)

    def _respond(self):
        text = "" if self.fault == "empty response" else "Hello."
        output = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}]
        usage = {"input_tokens": 9, "output_tokens": 2}
        response = {"object": "response", "status": "completed", "output": output, "usage": usage}
        self._send(response, 404 if self.fault == "no responses route" else 200)

    def _stream(self, body):
        prompt = body["messages"][-1]["content"]
        reply = self.server.answer(prompt) if self.server.answer else "Hello there."
        if isinstance(reply, int):
            self._send({"error": {"message": "The engine failed."}}, reply)
            return
        limit = body.get("max_completion_tokens") or body["max_tokens"]
        tokens = limit * [" the"] if body.get("ignore_eos") else re.findall(r"\s*\S+", reply)[:limit]
        ending = "length" if len(tokens) == limit else "stop"
        chunks = [{"choices": [{"index": 0, "delta": {"content": token}}]} for token in tokens]
        if self.fault != "no finish reason":
            chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": ending}]})
        if self.fault != "no usage":
            chunks.append({"choices": [], "usage": self._usage(20, len(tokens))})
        events = [json.dumps({"object": "chat.completion.chunk", **chunk}) for chunk in chunks]
        if self.fault == "error in the stream":
            events.insert(1, '{"error": {"message": "worker died"}}')
        if self.fault != "no done":
            events.append("[DONE]")
        self._write(200, "text/event-stream", "".join(f"data: {event}\r\n\r\n" for event in events))

    def _complete(self, body):
        last, prompt_tokens = body["messages"][-1], 20
        if last["role"] == "tool":
            message = {"tool_calls": [_CALL]} if self.fault == "ignores the result" else {"content": "It is sunny."}
        elif "tools" in body:
            message = self._call()
        elif "chat_template_kwargs" in body:
            message = self._think(body["chat_template_kwargs"]["enable_thinking"])
        elif "response_format" in body:
            message = {"content": self._city()}
        elif isinstance(last["content"], list):
            has_image = any(part["type"] == "image_url" for part in last["content"])
            sees = has_image and self.fault not in ("ignores the image", "ignores the image and rambles")
            message = {"content": "Red." if sees else "None."}
            if self.fault == "ignores the image and rambles":
                message = {"content": f"Colour {next(self.server.counter)}"}
            prompt_tokens += has_image + (256 if sees and self.fault != "leaves images out of usage" else 0)
        else:
            message = {"content": f"You said: {last['content']}"}
        reason = "tool_calls" if "tool_calls" in message and self.fault != "wrong finish reason" else "stop"
        choice = {"index": 0, "message": {"role": "assistant", "content": None, **message}, "finish_reason": reason}
        self._send({"object": "chat.completion", "choices": [choice], "usage": self._usage(prompt_tokens, 5)})

    def _call(self):
        def call(**changes):
            return {"tool_calls": [_CALL | {"function": _CALL["function"] | changes}]}

        return {
            "call in the text": {"content": '<|tool_call>call:get_weather{city:<|"|>Lisbon<|"|>}<tool_call|>'},
            "call as plain JSON": {"content": json.dumps(_CALL["function"])},
            "no call": {"content": "I cannot know that."},
            "markup beside the call": call() | {"content": "<tool_call|>"},
            "broken arguments": call(arguments='{"city": "Lisbon"'),
            "wrong arguments": call(arguments='{"town": "Lisbon"}'),
            "arguments as an object": call(arguments={"city": "Lisbon"}),
            "unknown tool": call(name="weather"),
        }.get(self.fault, call())

    def _think(self, on):
        if not on and self.fault != "always thinks":
            return {"content": "42"}
        return {
            "reasoning in the answer": {"content": f"<|channel>thought\n{_THOUGHT}<channel|>42"},
            "reasoning without markup": {"content": f"{_THOUGHT} 42"},
            "reasoning twice": {"reasoning_content": _THOUGHT, "content": f"{_THOUGHT} 42"},
            "answer in the reasoning": {"reasoning_content": f"{_THOUGHT} 42"},
            "newer field name": {"reasoning": _THOUGHT, "content": "42"},
        }.get(self.fault, {"reasoning_content": _THOUGHT, "content": "42"})

    def _city(self):
        city = {"name": "Lisbon", "districts": 24, "coastal": True}
        return {
            "wrong type": json.dumps(city | {"districts": "24"}),
            "extra key": json.dumps(city | {"country": "Portugal"}),
            "missing key": '{"name": "Lisbon"}',
            "fenced JSON": f"```json\n{json.dumps(city)}\n```",
        }.get(self.fault, json.dumps(city))

    def _usage(self, prompt, completion):
        total = prompt + completion + (self.fault == "wrong total")
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}

    def _send(self, document, status=200):
        self._write(status, "application/json", json.dumps(document))

    def _write(self, status, content_type, text):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

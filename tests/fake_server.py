"""A stand-in for `vllm serve` on loopback, for injecting faults and counting queries."""

import base64
import io
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image

from fumo_priors.settings import LABELS

FIRST_LABEL_ID = 100


class FakeServer(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, model):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.model = str(model)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reply = "[]"
        self.delay = 0
        self.fault = lambda body: None  # May give (status, text) to send in place of the answer.
        self.edit_logprobs = lambda logprobs: logprobs
        self.patches, self.boxes = [], []  # The images of the answered queries.
        self.busy = self.most_busy = 0
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def queries(self):
        return len(self.patches) + len(self.boxes)

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""

    def answer(self, path, body):
        if path == "/v1/models":
            return 200, json.dumps({"data": [{"id": self.model, "root": self.model}]})
        if path == "/tokenize":
            reply = [FIRST_LABEL_ID + LABELS.index(m["content"][0]["text"]) for m in body["messages"][1:]]
            return 200, json.dumps({"tokens": [1, 2, *reply]})
        picture, prompt = body["messages"][0]["content"]
        image = np.array(Image.open(io.BytesIO(base64.b64decode(picture["image_url"]["url"].split(",")[1]))))
        is_probe = prompt["text"] == "Rate it."
        if not is_probe:
            with self.lock:
                self.busy += 1
                self.most_busy = max(self.most_busy, self.busy)
            time.sleep(self.delay)
            with self.lock:
                self.busy -= 1
            if fault := self.fault(body):
                return fault
            (self.patches if body.get("logprobs") else self.boxes).append(image)
        logits = -np.abs(np.arange(5) - image.mean() / 64)
        logprobs = dict(enumerate((logits - np.logaddexp.reduce(logits)).tolist(), FIRST_LABEL_ID))
        logprobs = logprobs if is_probe else self.edit_logprobs(logprobs)
        top = [{"token": f"token_id:{token}", "logprob": value} for token, value in reversed(logprobs.items())]
        choice = {
            "finish_reason": "stop",
            "message": {"content": self.reply},
            "logprobs": {"content": [{"top_logprobs": top}]},
        }
        return 200, json.dumps({"choices": [choice], "usage": {"prompt_tokens": 50}})


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        status, text = self.server.answer(self.path, body | {"authorization": self.headers["Authorization"]})
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass

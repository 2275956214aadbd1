"""The little of a Weights & Biases server that a run needs to log and to resume, on loopback."""

import contextlib
import dataclasses
import gzip
import http.server
import json
import threading


@dataclasses.dataclass
class Run:
    history: dict = dataclasses.field(default_factory=dict)
    summary: str = "{}"
    exit_code: int | None = None

    def rows(self):
        return [json.loads(self.history[offset]) for offset in sorted(self.history)]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        if self.path.endswith("/file_stream"):
            reply = self.stream(self.server.runs[self.path.split("/")[-2]], json.loads(body))
        else:
            reply = {"data": self.query(json.loads(body))} if self.path == "/graphql" else {}
        text = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def stream(self, run, request):
        files = request.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            run.history.update(enumerate(history["content"], history["offset"]))
        if summary := files.get("wandb-summary.json"):
            run.summary = summary["content"][-1]
        run.exit_code = request.get("exitcode")
        return {}

    def query(self, request):
        query, variables = request["query"], request.get("variables") or {}
        name = variables.get("name")
        if "RunResumeStatus" in query:
            run = self.server.runs.get(name)
            bucket = run and {
                "id": name,
                "name": name,
                "summaryMetrics": run.summary,
                "historyLineCount": len(run.history),
                "historyTail": json.dumps([json.dumps(row) for row in run.rows()[-1:]]),
                "eventsLineCount": 0,
                "eventsTail": "[]",
                "logLineCount": 0,
                "config": "{}",
                "wandbConfig": '{"t": 1}',
            }
            return {"model": {"name": "tests", "entity": {"name": "me"}, "bucket": bucket}}
        if "UpsertBucket" in query:
            name = name or variables["id"]
            self.server.runs.setdefault(name, Run())
            project = {"name": "tests", "entity": {"name": "me"}}
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}
        if "CreateRunFiles" in query:
            return {"createRunFiles": {"runID": "", "uploadHeaders": [], "files": []}}
        if "viewer" in query:
            return {"viewer": {"id": "me", "entity": "me", "username": "me", "flags": "{}"}}
        return {}

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve():
    """Yields the server's URL, and its runs by id."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.runs = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.runs
        finally:
            server.shutdown()

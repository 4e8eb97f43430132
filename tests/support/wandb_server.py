"""A stand-in for Weights & Biases' server on loopback, with as much as its real client needs."""

import gzip
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROJECT = {"id": "p", "internalId": "p", "name": "canter", "entity": {"name": "someone"}}
COMMITTED = {
    "id": "a",
    "artifactSequence": {"name": "agent", "project": PROJECT},
    "artifactType": {"name": "model"},
    "state": "COMMITTED",
    "tags": [],
    "ttlIsInherited": False,
    **dict.fromkeys(("digest", "createdAt"), ""),
    **dict.fromkeys(("versionIndex", "ttlDurationSeconds", "size", "fileCount"), 0),
    **dict.fromkeys(("description", "metadata", "historyStep", "commitHash", "updatedAt")),
}


class WandbServer(ThreadingHTTPServer):
    """Keeps each run's fields and history by id, and every byte that it receives."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.history = defaultdict(dict), defaultdict(list)
        self.uploads, self.received = {}, b""
        self.is_up = threading.Event()
        """While this is clear, no request is answered."""
        self.is_up.set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.is_up.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """A client that has been killed is no error."""

    def answer(self, query, variables):
        name = re.match(r"\s*\w+\s*(\w*)", query)[1]
        if name == "UpsertBucket":
            run = variables.get("name") or variables["id"]
            self.runs[run] |= {key: x for key, x in variables.items() if x is not None}
            bucket = {"id": run, "name": run, "displayName": run, "project": PROJECT}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if name == "RunResumeStatus":
            return {"model": PROJECT | {"bucket": self._resume_status(variables["name"])}}
        if name == "CreateRunFiles":
            files = [{"name": x, "uploadUrl": f"{self.url}/{x}"} for x in variables["files"]]
            return {"createRunFiles": {"runID": "", "uploadHeaders": [], "files": files}}
        if name == "ArtifactByID":
            return {"artifact": COMMITTED}
        if name == "ArtifactType":
            return {"project": None}
        if name == "CreateArtifact":
            artifact = {"id": "a", "state": "PENDING", "artifactSequence": {"latestArtifact": None}}
            return {"createArtifact": {"artifact": artifact}}
        if name in ("CreateArtifactManifest", "UpdateArtifactManifest"):
            file = {"uploadUrl": f"{self.url}/manifest", "uploadHeaders": []}
            return {name[0].lower() + name[1:]: {"artifactManifest": {"id": "m", "file": file}}}
        if name == "CreateArtifactFiles":
            nodes = [
                {"uploadUrl": f"{self.url}/{x['name']}", "artifact": {"id": "a"}}
                for x in variables["input"]["artifactFiles"]
            ]
            return {"createArtifactFiles": {"files": {"edges": [{"node": x} for x in nodes]}}}
        return {"viewer": {"id": "v", "entity": "someone", "username": "someone", "flags": "{}"}}

    def _resume_status(self, run):
        if run not in self.runs:
            return None
        lines = [json.dumps(row) for row in self.history[run]]
        return {
            "id": run,
            "name": run,
            "config": self.runs[run]["config"],
            "wandbConfig": '{"t": 1}',
            "historyLineCount": len(lines),
            "historyTail": json.dumps(lines[-1:]),
            "summaryMetrics": lines[-1] if lines else "{}",
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
        }


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_PUT(self):
        self.server.uploads[self.path[1:]] = self._body()
        self._reply({})

    def do_POST(self):
        body = json.loads(self._body())
        if self.path == "/graphql":
            return self._reply({"data": self.server.answer(body["query"], body.get("variables"))})
        run = self.path.split("/")[-2]
        if chunk := body.get("files", {}).get("wandb-history.jsonl"):
            self.server.history[run][chunk["offset"] :] = map(json.loads, chunk["content"])
        if body.get("complete"):
            self.server.runs[run]["exitcode"] = body["exitcode"]
        return self._reply({})

    def _body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.received += body
        self.server.is_up.wait()
        return body

    def _reply(self, content):
        self.send_response(200)
        self.send_header("Content-Length", len(body := json.dumps(content).encode()))
        self.end_headers()
        self.wfile.write(body)

"""Just enough of wandb's server, on loopback, to take runs and workspaces."""

import gzip
import json
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandbServer(ThreadingHTTPServer):
    """`fault` is None, an HTTP status, or "hang". The ids in `deleted` are refused with the status that they map to.

    `received` has the path and the body of every request.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.history, self.views, self.fault = defaultdict(list), [], None
        self.runs, self.summaries, self.deleted = defaultdict(dict), defaultdict(dict), {}
        self.received, self.stopped = [], threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def stop(self):
        self.stopped.set()
        self.shutdown()
        self.server_close()

    def answer(self, query, variables):
        if "upsertView" in query:
            self.views.append(variables)
            return {"upsertView": {"view": {"id": "1", "name": variables["name"]}, "inserted": True}}
        if "upsertBucket" in query:
            self.runs[variables["name"]] |= {key: x for key, x in variables.items() if x is not None}
            project = {"id": "1", "name": variables["project"], "entity": {"id": "1", "name": "team"}}
            return {"upsertBucket": {"bucket": {"id": "1", "name": variables["name"], "project": project}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload/{name}"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        if "RunResumeStatus" in query:
            rows, summary = self.history[variables["name"]], self.summaries[variables["name"]]
            bucket = {
                "id": "1",
                "name": variables["name"],
                "historyLineCount": len(rows),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "historyTail": json.dumps([json.dumps(row) for row in rows[-1:]]),
                "eventsTail": "[]",
                "summaryMetrics": json.dumps({key: x for key, x in summary.items() if not key.startswith("_")}),
                "config": "{}",
                "wandbConfig": '{"t": 1}',
            }
            return {"model": {"id": "1", "name": "marl", "bucket": bucket if rows else None}}
        if "viewer" in query:
            return {"viewer": {"id": "1", "entity": "team", "username": "user", "teams": {"edges": []}}}
        return None


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if server.fault == "hang":
            server.stopped.wait()
            return
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        server.received.append((self.path, body))
        request = json.loads(body)
        reply, status, variables = {}, server.fault or 200, request.get("variables") or {}
        if not server.fault and self.path.endswith("/file_stream"):
            if chunk := request.get("files", {}).get("wandb-history.jsonl"):
                server.history[self.path.split("/")[-2]][chunk["offset"] :] = map(json.loads, chunk["content"])
            if chunk := request.get("files", {}).get("wandb-summary.json"):
                server.summaries[self.path.split("/")[-2]] = json.loads(chunk["content"][-1])
        elif "upsertBucket" in request.get("query", "") and (name := variables.get("name")) in server.deleted:
            status = server.deleted[name]
            reply = {"errors": [{"message": f"run {name} was previously created and deleted; try a new run id"}]}
        elif not server.fault:
            data = server.answer(request["query"], variables)
            reply = {"data": data} if data else {"errors": [{"message": "not in this mock"}]}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def do_PUT(self):
        self.server.received.append((self.path, self.rfile.read(int(self.headers.get("Content-Length", 0)))))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments):
        pass

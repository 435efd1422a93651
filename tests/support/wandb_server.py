"""As much of a Weights & Biases server as its real client needs to create a run, resume it and send its history."""

import gzip
import json
from http.server import BaseHTTPRequestHandler

_VIEWER = {"id": "1", "entity": "ada", "username": "ada"}


def wandb_handler(runs):
    """`runs` comes to map "project/id" to the rows of that run's history."""

    class Server(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = json.loads(gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body)
            if self.path.endswith("/file_stream"):
                rows = runs["/".join(self.path.split("/")[-3:-1])]
                if history := request.get("files", {}).get("wandb-history.jsonl"):
                    rows[history["offset"] :] = map(json.loads, history["content"])
                return self.reply({})
            return self.reply({"data": _answer(runs, request["query"], request.get("variables") or {})})

        def reply(self, value):
            body = json.dumps(value).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    return Server


def _answer(runs, query, variables):
    run = f"{variables.get('project')}/{variables.get('name')}"
    project = {"name": variables.get("project"), "entity": {"name": "ada"}}
    bucket = {"id": run, "name": variables.get("name"), "project": project}
    if "upsertBucket" in query:
        runs.setdefault(run, [])
        return {"upsertBucket": {"bucket": bucket}}
    if "createRunFiles" in query:
        return {"createRunFiles": {"runID": run, "uploadHeaders": [], "files": []}}
    if "serverInfo" in query:
        return {"serverInfo": {"features": []}, "viewer": _VIEWER}
    if "RunResumeStatus" in query:
        rows = runs.get(run, [])
        past = {
            "historyLineCount": len(rows),
            "historyTail": json.dumps([json.dumps(row) for row in rows[-1:]]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "summaryMetrics": json.dumps({name: value for row in rows for name, value in row.items()}),
            "config": "{}",
            "wandbConfig": '{"t": 1}',
        }
        return {"model": project | {"bucket": bucket | past if run in runs else None}}
    return {"viewer": _VIEWER} if "viewer" in query else {}

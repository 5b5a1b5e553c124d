"""A loopback mock of the parts of the W&B server that the real client needs."""

import contextlib
import json
import re
from urllib.parse import quote, unquote

import wandb

from tests.harness.loopback import LoopbackServer

ENTITY = "team"
KEY = "k" * 40
URL = "wandb://team/curvediff?tag="


class WandbServer(LoopbackServer):
    def __init__(self):
        super().__init__()
        self.runs, self.operations = {}, []
        self.fault = lambda operation: None  # Returns None, an HTTP status to fail with, or "hang".
        self.pad_rows = False  # Pad rows with None, as W&B does after a Parquet export.

    def add(self, name, tags=(), config=(), history=(), state="finished"):
        rows = [row | {"_step": index} for index, row in enumerate(history)]
        run = dict(name=name, tags=list(tags), config=dict(config), history=rows, state=state)
        return self.runs.setdefault(
            name, run | dict(group=None, commit=None, project="curvediff", files={})
        )

    def answer(self, method, path, body):
        if path.startswith("/storage/"):
            _, _, run, name = unquote(path).split("/", 3)
            if method == "PUT":
                self.runs[run]["files"][name] = body
            return 200, self.runs[run]["files"][name] if method == "GET" else {}
        request = json.loads(body or "{}")
        operation = "stream"
        if path == "/graphql":
            operation = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
        self.operations.append(operation)
        if fault := self.fault(operation):
            if fault == "hang":
                self.closing.wait(120)
            return 500 if fault == "hang" else fault, {"errors": [{"message": f"fault {fault}"}]}
        if operation == "stream":
            return 200, self.stream(self.runs[path.split("/")[4]], request)
        return 200, {"data": self.graphql(operation, request.get("variables") or {})}

    def stream(self, run, request):
        if chunk := request.get("files", {}).get("wandb-history.jsonl"):
            run["history"][chunk["offset"] :] = map(json.loads, chunk["content"])
        if request.get("complete"):
            run["state"] = "failed" if request.get("exitcode") else "finished"
        return {}

    def graphql(self, operation, variables):
        if operation in ("Viewer", "GetDefaultEntity", "GetViewer"):
            return {"viewer": {"id": "1", "entity": ENTITY, "username": ENTITY}}
        if operation == "UpsertBucket":
            return self.upsert(variables)
        if operation == "CreateRunFiles":
            run = variables["run"]
            files = [{"name": n, "uploadUrl": self.address(run, n)} for n in variables["files"]]
            return {"createRunFiles": {"runID": run, "uploadHeaders": [], "files": files}}
        if operation == "RunFiles":
            return self.files(variables["name"], variables["pattern"].strip("%"))
        if operation == "Runs":
            return self.page(variables)
        run = self.runs.get(
            variables.get("name") or variables.get("run") or variables.get("runName")
        )
        return {"project": {"run": run and self.node(run) | self.history(run, variables)}}

    def address(self, run, name):
        return f"{self.url}/storage/{run}/{quote(name)}"

    def files(self, run, part_of_name):
        edges = [
            {"node": {"name": name, "url": self.address(run, name), "sizeBytes": len(data)}}
            for name, data in self.runs[run]["files"].items()
            if part_of_name in name
        ]
        files = {"edges": edges, "pageInfo": {"hasNextPage": False}}
        return {"project": {"run": {"fileCount": len(edges), "files": files}}}

    def upsert(self, variables):
        name = variables.get("name") or variables["id"]
        run = self.add(name, state="running")
        for run_key, variable_name in (
            ("tags", "tags"),
            ("group", "groupName"),
            ("project", "project"),
        ):
            run[run_key] = variables.get(variable_name) or run[run_key]
        run["config"] |= {
            k: v["value"] for k, v in json.loads(variables.get("config") or "{}").items()
        }
        project = {"name": run["project"], "entity": {"name": ENTITY}}
        return {
            "upsertBucket": {
                "bucket": {"id": name, "name": name, "displayName": name, "project": project}
            }
        }

    def page(self, variables):
        def matches(run, condition):
            ((key, value),) = condition.items()
            return value in run["tags"] if key == "tags" else run["config"].get(key[7:]) == value

        conditions = json.loads(variables.get("filters") or "{}").get("$and", [])
        matching_runs = [
            run for run in self.runs.values() if all(matches(run, c) for c in conditions)
        ]
        first = int(variables.get("cursor") or 0)
        last = first + variables["perPage"]
        edges = [
            {"node": self.node(r), "cursor": str(i)}
            for i, r in enumerate(matching_runs[first:last], first + 1)
        ]
        info = {"hasNextPage": last < len(matching_runs), "endCursor": str(last)}
        return {
            "project": {"runCount": len(matching_runs), "runs": {"edges": edges, "pageInfo": info}}
        }

    def node(self, run):
        summary = {key: value for row in run["history"] for key, value in row.items()}
        return {
            **dict.fromkeys(("id", "name", "displayName"), run["name"]),
            **{key: run[key] for key in ("tags", "state", "group", "commit")},
            **dict.fromkeys(("description", "notes", "jobType")),
            "config": json.dumps({key: {"value": value} for key, value in run["config"].items()}),
            "summaryMetrics": json.dumps(summary),
            "historyLineCount": len(run["history"]),
            "historyKeys": {"lastStep": len(run["history"]) - 1},
        }

    def history(self, run, variables):
        spec = json.loads(variables.get("spec") or "{}") or variables
        rows, keys = run["history"], spec.get("keys", [])
        chosen = rows[spec.get("minStep", 0) : spec.get("maxStep", len(rows)) + bool(keys)]
        if keys:
            chosen = [
                {k: row.get(k) for k in keys}
                for row in chosen
                if self.pad_rows or set(keys) <= set(row)
            ]
        return {
            "parquetHistory": {"parquetUrls": [], "liveData": []},
            "history": list(map(json.dumps, chosen)),
            "sampledHistory": [chosen[: spec.get("samples", 500)]],
        }


@contextlib.contextmanager
def logged_in_server(monkeypatch):
    with WandbServer() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        wandb.teardown()  # Otherwise this process's client would keep its settings and its server.
        yield server
    wandb.teardown()

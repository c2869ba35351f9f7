"""A stack whose Pulumi updates and cluster only record what is asked of them, in order."""

import contextlib
import json
import threading
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from dynorig.config.load import load_plan
from dynorig.config.stack_file import StackFile
from dynorig.lifecycle import down, pod_logs, results, stacks, teardown
from dynorig.lifecycle.runner import RunRequest
from dynorig_components.kube.results import Collection
from dynorig_components.kube.volume import CopyError
from dynorig_perf.job.inputs import Context
from dynorig_perf.result import Provenance, Result


class Lines(list):
    def __call__(self, line, style=""):
        self.append(line)

    def waiting_for(self, what):
        pass

    def step(self, title):
        return contextlib.nullcontext()


class World:
    disposable = False

    def __init__(self, folder, patch, progress=None):
        self.calls, self.folder = [], folder
        self.progress = Lines() if progress is None else progress
        self.plan = load_plan("b200", cwd=folder)
        self.request = RunRequest(self.plan)
        self.on_up = lambda emit: None
        self.on_destroy = lambda: None
        self.job_result = {"valid": True}
        self.fetch_error = self.gpus_since = self.out = None
        self.stopped = threading.Event()
        self._ups = 0
        pulumi = SimpleNamespace(outputs=dict)
        self.ref = stacks.StackRef(StackFile("b200", None, {}), folder, self.plan)
        self.stack = stacks.OpenStack(self.ref, pulumi, self, self.progress)
        patch(stacks, "cluster_of", lambda *_, **__: self)
        patch(teardown, "release_workers", lambda *_, **__: self._stop("end workers"))
        patch(teardown, "blocker", lambda *_: None)
        patch(results, "collect", self._collect)
        patch(down, "find_stack", lambda *_, **__: self.ref)
        patch(down, "open_existing", lambda *_, **__: contextlib.nullcontext(self.stack))
        self.benchmark_pods = []
        for module in (teardown, results, down, pod_logs):
            patch(module, "KubeApi", lambda *_, **__: SimpleNamespace(list=lambda *_, **__: self.benchmark_pods))

    def up(self, plan=None, invocation=None, *, refresh=False, on_event=None):
        self.given, self.invocation = plan, invocation
        self._ups += 1
        self.stopped.clear()
        self.calls.append("up")
        self.on_up(on_event)
        self.calls.append("up ended")

    def destroy(self):
        self.on_destroy()
        self.calls.append("destroy")

    def recover(self):
        pass

    def export(self):
        if not self._ups:
            return {}
        collection = Collection(
            job="bench",
            uid=f"job-{self._ups}",
            access="access",
            folder=self.out or self.folder / "results",
            run_folders=not self.out,
            context=Context(),
            gpus_since=self.gpus_since,
        )
        created = (datetime.now(UTC) - timedelta(minutes=5)).isoformat()
        graph = {
            "urn": "urn::server-graph",
            "type": "kubernetes:nvidia.com/v1beta1:DynamoGraphDeployment",
            "inputs": {"metadata": {"name": "gemma", "namespace": "team"}},
            "outputs": {"metadata": {"creationTimestamp": created}},
        }
        provider = {"urn": "urn::cluster", "type": "pulumi:providers:kubernetes", "inputs": {}}
        outputs = {"collection": collection.model_dump_json()}
        return {
            "resources": [provider, graph, {"urn": "urn::b", "type": "dynorig:index:Benchmark", "outputs": outputs}]
        }

    def remove_orphans(self, progress):
        return False

    def check_owner(self, deploying):
        pass

    def release(self, progress):
        self._stop("release")
        progress("Released.")

    def ask_price(self, progress):
        return None

    def leftovers(self):
        return []

    def explain_failure(self, text):
        return None

    def saved(self, folder):
        return json.loads((folder / "result.json").read_text())

    def _stop(self, what):
        self.calls.append(what)
        self.stopped.set()

    def _collect(self, api, collection):
        if self.fetch_error and not (isinstance(self.fetch_error, CopyError) and not collection.run_folders):
            raise self.fetch_error
        fields = {"provenance": Provenance(node_type="sandbox")} | self.job_result
        return Result(stack="b200", run_id=collection.uid, simulated=False, **fields)

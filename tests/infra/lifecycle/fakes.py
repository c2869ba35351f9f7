"""A stack whose Pulumi updates and cluster only record what is asked of them, in order."""

import contextlib
import json
import threading
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from dynorig.automation.updates import UpdateError
from dynorig.config.load import load_plan
from dynorig.config.stack_file import StackFile
from dynorig.lifecycle import down, rounds, stacks, teardown
from dynorig.lifecycle.rounds import RunRequest, graphs_of
from dynorig_components.kube.results import ResultLocation
from dynorig_components.kube.volume import CopyError
from dynorig_perf.errors import RunError
from dynorig_perf.events import Event, EventKind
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
    """`on_up` is called for each graph in turn, with its plan in `given`. What it raises fails that graph."""

    disposable = False

    def __init__(self, folder, patch, progress=None):
        self.calls, self.folder = [], folder
        self.progress = Lines() if progress is None else progress
        self.plan = load_plan("b200", cwd=folder)
        self.request = RunRequest(self.plan)
        self.on_up = lambda emit: None
        self.on_destroy = lambda: None
        self.job_result = {"valid": True}
        self.fetch_error = self.gpus_since = None
        self.graphs, self.workers = [], {}
        """The last update's graphs, and by name the update that started each graph whose workers run."""
        self._results = {}
        self.stopped = threading.Event()
        self._ups, self._began = 0, datetime.now(UTC)
        pulumi = SimpleNamespace(outputs=dict)
        self.ref = stacks.StackRef(StackFile("b200", None, {}), folder, self.plan)
        self.stack = stacks.OpenStack(self.ref, pulumi, self, self.progress)
        patch(stacks, "cluster_of", lambda *_, **__: self)
        patch(teardown, "release_workers", lambda *_, spare, **__: self._stop("end workers", spare))
        patch(rounds, "workers_of", self._workers_of)
        patch(teardown, "blocker", lambda *_: None)
        patch(teardown, "collect", self._collect)
        patch(down, "find_stack", lambda *_, **__: self.ref)
        patch(down, "open_existing", lambda *_, **__: contextlib.nullcontext(self.stack))
        self.benchmark_pods = []
        for module in (teardown, down, rounds):
            patch(module, "KubeApi", lambda *_, **__: SimpleNamespace(list=lambda *_, **__: self.benchmark_pods))

    def up(self, graphs=None, invocation=None, *, refresh=False, on_event=None):
        self.graphs, self.invocation = graphs or graphs_of([self.request], self.folder), invocation
        self._ups += 1
        self.stopped.clear()
        self.calls.append("up")
        self.workers = {graph.name: self._ups for graph in self.graphs} | self.workers
        for graph in self.graphs:
            self.graph, self.given = graph, graph.plan
            if graph.position:
                self._up_in_round(graph.position, on_event)
            else:
                self.on_up(on_event)
        self.calls.append("up ended")

    def _up_in_round(self, position, on_event):
        try:
            self.on_up(lambda event: on_event(replace(event, position=position)))
        except UpdateError:
            raise
        except RunError as error:
            on_event(Event(EventKind.FAILED, "", {"message": str(error)}, position))
        else:  # The benchmark's step saves its result while the other graphs go on.
            collection = self._collection(self.graph)
            collection.save(self._collect(None, collection))
        finally:
            self._results[f"job-{self._ups}-{position}"] = self.job_result

    def destroy(self):
        self.on_destroy()
        self.calls.append("destroy")

    def recover(self):
        pass

    def export(self):
        if not self._ups:
            return {}
        in_round = {graph.name: graph.position for graph in self.graphs if graph.position}
        plan = {"urn": "urn::plan", "type": "dynorig:index:Plan", "outputs": {"round": in_round}}
        provider = {"urn": "urn::cluster", "type": "pulumi:providers:kubernetes", "inputs": {}}
        return {"resources": [plan, provider, *(each for graph in self.graphs for each in self._resources(graph))]}

    def _collection(self, graph):
        share = graph.plan.gpus / sum(each.plan.gpus for each in self.graphs) if graph.position else None
        return ResultLocation(
            job="bench",
            uid=f"job-{self._ups}-{graph.position}" if graph.position else f"job-{self._ups}",
            access="access",
            folder=self.folder / "results" if graph.run_folders else graph.results,
            run_folders=graph.run_folders,
            context=Context(provenance=Provenance(pool_share=share)),
            gpus_since=self.gpus_since,
        )

    def _resources(self, graph):
        created = (self._began - timedelta(minutes=5)).isoformat()
        yield {
            "urn": f"urn::{graph.resource_name('server-graph')}",
            "type": "kubernetes:nvidia.com/v1beta1:DynamoGraphDeployment",
            "inputs": {"metadata": {"name": graph.round_name or "gemma", "namespace": "team"}},
            "outputs": {"metadata": {"creationTimestamp": created}},
        }
        outputs = {"collection": self._collection(graph).model_dump_json()}
        yield {"urn": f"urn::{graph.resource_name('benchmark')}", "type": "dynorig:index:Benchmark", "outputs": outputs}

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

    def _workers_of(self, api, name):
        return [{"metadata": {"uid": f"{name} of update {self.workers[name]}"}}] if name in self.workers else []

    def _stop(self, what, spare=()):
        self.workers = {name: update for name, update in self.workers.items() if name in spare}
        self.calls.append(f"{what} but {', '.join(spare)}" if spare else what)
        self.stopped.set()

    def _collect(self, api, collection):
        if self.fetch_error and not (isinstance(self.fetch_error, CopyError) and not collection.run_folders):
            raise self.fetch_error
        fields = {"provenance": {"nodeType": "sandbox"}} | self._results.get(collection.uid, self.job_result)
        result = Result(stack="b200", run_id=collection.uid, simulated=False, **fields)
        provenance = result.provenance.model_copy(update={"pool_share": collection.context.provenance.pool_share})
        return result.model_copy(update={"provenance": provenance})

"""Today's code reads the state of a sandbox stack that the released commit deployed.

`released/sandbox-state.json` is its export, less the Jobs' source code, `managedFields` and local paths.
"""

import base64
import json
import pickle
from pathlib import Path

from pulumi import dynamic

from dynorig.automation.state import read_deployed

STATE = json.loads((Path(__file__).parent / "released" / "sandbox-state.json").read_text())["deployment"]
STEPS = [each for each in STATE["resources"] if "__provider" in each.get("inputs", {})]


def test_the_state_alone_says_which_workers_to_release_and_where_the_results_are():
    deployed = read_deployed(STATE, None)

    assert (deployed.server, deployed.dynamo) == ("gemma4-31b-agg-b200-agentic", True)
    assert (deployed.connection.namespace, deployed.connection.context) == ("dynorig-sandbox", "sandbox")
    assert deployed.collection.uid in next(each["outputs"]["key"] for each in STEPS if "benchmark" in each["urn"])
    assert not deployed.warnings


def test_each_steps_pickled_provider_loads_and_runs_it_again_only_when_its_key_changes():
    assert len(STEPS) == 6
    for step in STEPS:
        provider = pickle.loads(base64.b64decode(step["inputs"]["__provider"]))

        assert isinstance(provider, dynamic.ResourceProvider)
        assert not provider.diff(step["id"], step["outputs"], step["inputs"]).changes
        assert provider.diff(step["id"], step["outputs"], step["inputs"] | {"key": "another"}).changes

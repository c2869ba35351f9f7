"""Gives what the program declares to the Terraform AWS provider, which is the code inside Pulumi's AWS provider.

`validate({"a label": declarations(plan)})` runs only the provider's validators. A call takes a few seconds however
many plans it gets, so give it all of them at once.
"""

import json
import os
import re
import socket
import subprocess
import tempfile
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from unittest.mock import patch

from pulumi.runtime.mocks import MockMonitor

from dynorig.offline import answers
from dynorig.tools.cache import installed
from dynorig.tools.installers import conda_tool
from tests.infra.aws.faults import Scenario
from tests.infra.aws.stacks import ScenarioMocks, declare_site

_PROVIDER = "registry.terraform.io/hashicorp/aws"
_OVERRIDE_WARNING = "Provider development overrides are in effect"
_PLURALS = (("s", ""), ("es", ""), ("ies", "y"))
_TOO_NEW = {"aws:ec2/getCapacityBlockReservation:getCapacityBlockReservation"}
"""Invokes that conda-forge's build of the provider does not have yet."""


@dataclass
class Declaration:
    """An AWS resource or an invoke, in Pulumi's spelling."""

    token: str
    name: str
    inputs: dict
    outputs: dict = field(default_factory=dict)
    """What the mock invented for a resource. An invoke has none."""
    after: list = field(default_factory=list, repr=False)
    """The resources that it depends on, directly or not."""

    @property
    def mode(self):
        return "resource" if self.outputs else "data"

    @cached_property
    def type(self):
        """Terraform's name for the type, which has the service in it for all but the oldest."""
        service, kind = self.token.split(":")[1].partition("/")[0], self.token.rpartition(":")[2].removeprefix("get")
        names = _schema()[self.mode]
        return _spelling(f"aws{service}{kind}", names, exact=True) or _spelling(f"aws{kind}", names, exact=True)

    @property
    def label(self):
        return re.sub(r"\W", "_", self.name)

    @property
    def address(self):
        return f"{self.type}.{self.label}"


def opentofu_environment():
    """A folder that holds `bin/tofu`, and under `plugins` the AWS provider that Pulumi's wraps. It takes 1.4 GB."""
    specs = ["opentofu ==1.11.5", "terraform-provider-aws ==6.46.0"]
    return conda_tool("opentofu", specs, print, what="OpenTofu and the Terraform AWS provider")


def declarations(plan, scenario=None):
    """Every AWS resource of a plan's site, and every invoke that it makes."""
    found, by_urn, needs = [], {}, {}
    register = MockMonitor.RegisterResource

    class Recording(ScenarioMocks):
        def invoke(self, token, args):
            if token not in _TOO_NEW and not any((each.token, each.inputs) == (token, args) for each in found):
                found.append(Declaration(token, f"{token.rpartition(':')[2]}-{len(found)}", args))
            return super().invoke(token, args)

    mocks = Recording(plan.region, scenario or Scenario())

    # Mocks are not told what a resource depends on, but their monitor is.
    def record(monitor, request):
        reply = register(monitor, request)
        needs[reply.urn] = set(request.dependencies).union(*(needs.get(urn, ()) for urn in request.dependencies))
        if request.type.startswith("aws:"):
            inputs = mocks.declared[-1].inputs
            outputs = {"id": reply.id, **answers.outputs(request.type, request.name, inputs, reply.id)}
            after = [each for urn, each in by_urn.items() if urn in needs[reply.urn]]
            by_urn[reply.urn] = Declaration(request.type, request.name, inputs, outputs, after)
        return reply

    with patch.object(MockMonitor, "RegisterResource", record):
        declare_site(plan, mocks=mocks)
    return [*found, *by_urn.values()]


def validate(plans):
    """For each label's declarations, the errors and warnings of the provider's validators. It calls no API."""
    files, users = {}, {}
    for label, declared in plans.items():
        for each in declared:
            body = _body(each)
            file = files.setdefault((each.mode, each.type, json.dumps(body)), f"n{len(files)}")
            users.setdefault(f"{file}.tf.json", []).append((label, each.name))
    with tempfile.TemporaryDirectory() as folder:
        for (mode, type_, body), file in files.items():
            Path(folder, f"{file}.tf.json").write_text(json.dumps({mode: {type_: {file: json.loads(body)}}}))
        done = _tofu(Path(folder), "validate", "-json")
    assert done.stdout.startswith("{"), done.stderr
    problems = {label: [] for label in plans}
    for found in json.loads(done.stdout)["diagnostics"]:
        if found["summary"] != _OVERRIDE_WARNING:
            assert "range" in found, found
            for label, name in users[found["range"]["filename"]]:
                problems[label].append(f"{name}: {found['summary']} {found['detail']}".strip())
    return problems


class Deployment:
    """Declarations that the provider creates and destroys at `endpoint`, in the order that Pulumi would."""

    def __init__(self, folder, declared, *, endpoint, region):
        self._folder, self._endpoint = folder, endpoint
        config = {"provider": {"aws": {"region": region, "max_retries": 1}}}
        for each in declared:
            text = json.dumps(_body(each))
            for earlier in each.after:
                for output in ("arn", "id"):
                    text = text.replace(earlier.outputs[output], f"${{{earlier.address}.{output}}}")
            body = json.loads(text) | {"depends_on": [earlier.address for earlier in each.after]}
            config.setdefault(each.mode, {}).setdefault(each.type, {})[each.label] = body
        (folder / "stack.tf.json").write_text(json.dumps(config, indent=1))

    def create(self):
        self._apply()

    def destroy(self):
        self._apply("-destroy", "-refresh=false")

    def state(self):
        """What the provider read back of each resource, by address."""
        resources = json.loads((self._folder / "terraform.tfstate").read_text())["resources"]
        managed = [each for each in resources if each["mode"] == "managed"]
        return {f"{each['type']}.{each['name']}": each["instances"][0]["attributes"] for each in managed}

    def _apply(self, *options):
        arguments = ["apply", "-auto-approve", "-no-color", "-parallelism=50", *options]
        done = _tofu(self._folder, *arguments, endpoint=self._endpoint)
        assert done.returncode == 0, done.stderr


def _tofu(folder, *arguments, endpoint=None):
    tools = opentofu_environment()
    [plugin] = (tools / "plugins" / _PROVIDER).glob("*/*")
    # An override needs no `init`, and saves each command a checksum of 1.3 GB.
    overrides = f'provider_installation {{\n dev_overrides {{\n "{_PROVIDER}" = {json.dumps(str(plugin))}\n }}\n}}\n'
    (folder / "tofurc").write_text(overrides)
    required = {"terraform": {"required_providers": {"aws": {"source": _PROVIDER}}}}
    (folder / "provider.tf.json").write_text(json.dumps(required))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
        # Nothing is inherited, so no real credential is in reach. The proxy refuses a call that ignores the endpoint.
        env = {
            "HOME": str(folder),
            "TF_CLI_CONFIG_FILE": str(folder / "tofurc"),
            "AWS_ENDPOINT_URL": endpoint or nowhere,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_EC2_METADATA_DISABLED": "true",
            "HTTP_PROXY": nowhere,
            "HTTPS_PROXY": nowhere,
            "GOGC": os.environ["GOGC"],
        }
        command = [tools / "bin/tofu", *arguments]
        return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600, check=False)


@cache
def _schema():
    """The block of each type, by mode."""

    def build(folder):
        done = _tofu(folder, "providers", "schema", "-json")
        assert done.returncode == 0, done.stderr
        (folder / "schema.json").write_text(done.stdout)

    folder = installed("aws-schema", [opentofu_environment().name], build, print, what="the AWS provider's schema")
    schema = json.loads((folder / "schema.json").read_text())["provider_schemas"][_PROVIDER]
    kinds = {"resource": schema["resource_schemas"], "data": schema["data_source_schemas"]}
    return {mode: {name: each["block"] for name, each in types.items()} for mode, types in kinds.items()}


def _spelling(name, known, *, exact=False):
    """Which of Terraform's names Pulumi writes as `name`: in camel case and, for a list, in the plural."""
    wanted = name.lower()
    singulars = [] if exact else [wanted[: -len(end)] + stem for end, stem in _PLURALS if wanted.endswith(end)]
    squeezed = {each.replace("_", ""): each for each in known}
    return next((squeezed[each] for each in (wanted, *singulars) if each in squeezed), None)


def _body(declared):
    assert declared.type, f"Terraform has no type for {declared.token}"
    block = _schema()[declared.mode][declared.type]
    name = block.get("attributes", {}).get("name", {})
    auto_named = declared.outputs and (name.get("optional") or name.get("required"))
    return _block(({"name": declared.outputs["name"]} if auto_named else {}) | declared.inputs, block)


def _block(inputs, block):
    """A key that the schema lacks is passed on, for the provider to refuse."""
    attributes, nested = block.get("attributes", {}), block.get("block_types", {})
    body = {}
    for key, value in inputs.items():
        name = _spelling(key, [*attributes, *nested]) or key
        if name in nested:
            body[name] = [_block(each, nested[name]["block"]) for each in _listed(value)]
        else:
            body[name] = _value(value, attributes.get(name, {}).get("type"))
    return body


def _value(value, type_):
    match type_, value:
        case ["list" | "set", element], _:
            return [_value(each, element) for each in _listed(value)]
        case ["object", fields], dict():
            # Terraform wants every field of an object, set or not.
            given = {_spelling(key, fields) or key: each for key, each in value.items()}
            return dict.fromkeys(fields) | {key: _value(each, fields.get(key)) for key, each in given.items()}
        case _, dict():
            return {key: _value(each, None) for key, each in value.items()}
        case _, str():
            return value.replace("${", "$${").replace("%{", "%%{")
    return value


def _listed(value):
    """Pulumi writes a list of at most one item as that item."""
    return value if isinstance(value, list) else [value]

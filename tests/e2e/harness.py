"""A throwaway project in which tests type commands as a user would."""

import base64
import json
import os
import random
import shutil
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import yaml

ROOT = Path(__file__).parents[2]
HUB = "http://hub.sandbox.svc.cluster.local"
TOKEN = "hf_" + "Marker" * 6
SMALL = {"warmup": {"requests": 0}, "concurrency": 4, "processes": 1}


class Project:
    def __init__(self, folder):
        self.folder, self.home = folder / "project", folder / "home"
        shutil.copytree(ROOT / "stacks", self.folder / "stacks")
        (self.folder / "infra").mkdir()
        for name in ("Pulumi.yaml", ".gitignore", "infra/__main__.py", "infra/requirements.txt"):
            shutil.copy(ROOT / name, self.folder / name)
        for name in (".venv", "infra/.venv"):
            (self.folder / name).symlink_to(sys.prefix)
        self.home.mkdir()
        self._mark = uuid.uuid4().hex
        inherited = {key: value for key, value in os.environ.items() if key not in ("HF_TOKEN", "KUBECONFIG")}
        self.env = inherited | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "XDG_STATE_HOME": str(self.home),
            "DYNORIG_TEST_MARK": self._mark,
            "TMPDIR": str(self.home),
        }
        self.transcript = ""

    def write_stack(self, name, **config):
        file = self.folder / "stacks" / f"Pulumi.{name}.yaml"
        kept = yaml.safe_load(file.read_text()) if file.exists() else {}
        file.write_text(yaml.safe_dump(kept | {"config": {f"dynorig:{key}": value for key, value in config.items()}}))

    def leave_the_clone(self):
        """Moves to an empty folder, where dynorig comes from its wheel."""
        site = self.folder.with_name("site")
        self.sh(f"cd {ROOT} && {sys.executable} -m hatchling build -t wheel -d {site}")
        self.sh(f"{sys.executable} -m zipfile -e {site}/*.whl {site}")
        self.env["PYTHONPATH"] = str(site)
        self.folder = self.folder.with_name("empty")
        self.folder.mkdir()

    def commit(self):
        self.sh("git init -q . && git add -A && git -c user.name=t -c user.email=t@example.com commit -qm start")

    def sh(self, command, *, code=0, **env):
        done = subprocess.run(
            ["bash", "-c", command], cwd=self.folder, env=self.env | env, capture_output=True, text=True, timeout=900
        )
        done.output = done.stdout + done.stderr
        self.transcript += done.output
        assert done.returncode == code, done.output
        return done

    def start(self, command, **env):
        return Running(self, command, self.env | env)

    def json(self, command):
        return json.loads(self.sh(command).stdout)

    def results(self, stack):
        files = sorted((self.folder / "results" / stack).glob("*/result.json"))
        return [json.loads(file.read_text()) for file in files]

    def processes(self):
        """Those that its commands started, and the sandboxes' in its folders."""
        return [
            process.info["cmdline"]
            for process in psutil.process_iter(["environ", "cwd", "cmdline", "status"])
            if process.info["status"] != psutil.STATUS_ZOMBIE
            and (
                (process.info["environ"] or {}).get("DYNORIG_TEST_MARK") == self._mark
                or (process.info["environ"] or {}).get("TMPDIR", "").startswith(str(self.home))
                or (process.info["cwd"] or "").startswith(str(self.home))
            )
        ]


class Running:
    def __init__(self, project, command, env):
        self._log = project.home / f"{uuid.uuid4().hex}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                ["bash", "-c", f"exec env --default-signal=INT {command}"],
                cwd=project.folder,
                env=env,
                stdout=log,
                stderr=log,
            )

    @property
    def output(self):
        return self._log.read_text()

    def until(self, text):
        eventually(lambda: text in self.output or self.process.poll() is not None)
        assert text in self.output, self.output

    def ends(self, code):
        assert self.process.wait(600) == code, self.output
        return self.output


def eventually(condition, seconds=300):
    give_up = time.monotonic() + seconds
    while True:
        asked = time.monotonic()
        if (value := condition()) or time.monotonic() >= give_up:
            return value
        # A costly condition, such as one that runs kubectl, must leave the CPU to what it waits for.
        time.sleep(min(1, 0.1 + 4 * (time.monotonic() - asked)))


def write_trace(path, rows, *, output_tokens=20, padding=0):
    """`padding` makes the file larger without making it more work."""
    lines = [
        {"input_length": 1000, "output_length": output_tokens, "hash_ids": [0, row + 1]}
        | {"note": random.Random(row).randbytes(padding // rows // 2).hex()}
        for row in range(rows)
    ]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def forms_of(secret):
    """Plain, and in base64 at each of the three alignments."""
    encoded = [base64.b64encode(b"x" * shift + secret.encode()).decode() for shift in range(3)]
    return [secret, *(text[4:-4] for text in encoded)]


def leaks(secret, text, *folders):
    files = [file for folder in folders for file in folder.rglob("*") if file.is_file() and not file.is_symlink()]
    places = {"output": text} | {str(file): file.read_text(errors="replace") for file in files}
    return [place for place, content in places.items() if any(form in content for form in forms_of(secret))]

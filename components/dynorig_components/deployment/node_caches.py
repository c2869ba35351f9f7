"""Keeps checkpoints and compiled kernels on a node's local disk, for the next worker there."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from dynorig_components.deployment.components import Component, worker_components
from dynorig_components.deployment.launch import Container
from dynorig_components.manifests.pods import Input, Manifest, digest, hub_folder, literal
from dynorig_components.specs.deployment import ModelDeployment, WorkerGroup
from dynorig_components.specs.download import Checkpoint
from dynorig_components.specs.serving import STACK_SECRET, image_name_and_tag
from dynorig_perf.job.runtime import VOLUME, pinned_path

CONTAINER = "local-copy"

# These are added to users' pods, so they have names that no manifest would choose.
_SHARED, _LOCAL = "/dynorig-shared-cache", "/dynorig-local-cache"
_LOCAL_VOLUME = "dynorig-local-cache"

# The first pod on a node copies while the others wait for the lock. A file gets its name only when it is complete.
# A fifth of the disk is left free, because the kubelet evicts pods when its disk runs low.
SCRIPT = """set -eu
shared=$1 local=$2
shift 2
exec 9>"$local/.lock"
flock -n 9 || { echo "Waiting for another worker's copy"; flock 9; }
chmod 755 "$local"
while [ $# -gt 0 ]; do
  folder=$1 revision=$2 commit=$(basename "$(readlink "$shared/$3")")
  shift 3
  [ ! -L "$local/$folder" ] || rm "$local/$folder"
  export from="$shared/hub/$folder/snapshots/$commit" to="$local/$folder/snapshots/$commit"
  [ -n "$commit" ] && cd "$from" || { echo "$folder has no verified download of $revision"; exit 1; }
  find -L . -type f -exec sh -c 'for file; do [ -e "$to/$file" ] || printf "%s\\0" "$file"; done' - {} + >"$local/.new"
  if [ -s "$local/.new" ]; then
    bytes=0
    for size in $(xargs -0 stat -Lc %s <"$local/.new"); do bytes=$((bytes + size)); done
    room=$(($(stat -fc '(%a - %b / 5) * %S' "$local")))
    if [ "$bytes" -le "$room" ]; then
      echo "Copying $folder to the node: $((bytes / 1000000)) MB"
      put='cp -L "$from/$1" "$to/$1.part" && chmod a+r "$to/$1.part" && mv "$to/$1.part" "$to/$1"'
    else
      echo "The node's disk has no room for $folder, so workers read it from the PVC"
      put='ln -sfn "$from/$1" "$to/$1"'
    fi
    xargs -0 -n 1 -P 16 sh -c 'mkdir -p "$(dirname "$to/$1")" && '"$put" - <"$local/.new"
  else
    echo "$folder is already on the node"
  fi
  mkdir -p "$(dirname "$local/$folder/refs/$revision")"
  printf %s "$commit" >"$local/.ref" && mv "$local/.ref" "$local/$folder/refs/$revision"
done
for other in "$shared"/hub/models--*; do
  [ -e "$local/${other##*/}" ] || ln -sfn "$other" "$local/${other##*/}"
done
"""

_COMPILE_VOLUME = "dynorig-compile-cache"
_COMPILE_PATH = f"/{_COMPILE_VOLUME}"
_ROOTS = ("HOME", "XDG_CACHE_HOME")
# The image's user is unknown, so any may write. The closed parent keeps out the node's own users.
_OPEN_TO_USER = 'chmod 700 "$0" && mkdir -p "$0/$1" && chmod 777 "$0/$1"'


def script_arguments(checkpoints: Sequence[Checkpoint]) -> list[str]:
    """For each checkpoint: its folder in the cache, its revision, and the link to its verified snapshot."""
    return [
        word
        for each in checkpoints
        for word in (
            hub_folder(each.repository),
            each.revision,
            str(pinned_path(each.repository, each.revision).relative_to(VOLUME)),
        )
    ]


def use_local_copy(
    component: Component, checkpoints: Sequence[Checkpoint], *, volume: Input, cache: PurePosixPath, folder: str
) -> None:
    """Mounts the node's `folder` over `<cache>/hub`, so the engine's arguments need no change.

    `volume` is the name of the PVC's volume in the pod, and `cache` is where the main container mounts it.
    """
    pod, main = component.pod, component.main
    shared = {"name": volume, "mountPath": _SHARED, "readOnly": True}
    copier = {
        "name": CONTAINER,
        "image": main["image"],
        "imagePullPolicy": "IfNotPresent",
        "command": ["/bin/sh", "-c", literal(SCRIPT), CONTAINER],
        "args": [_SHARED, _LOCAL, *script_arguments(checkpoints)],
        "securityContext": {"runAsUser": 0},
        "volumeMounts": [shared, {"name": _LOCAL_VOLUME, "mountPath": _LOCAL}],
    }
    pod["initContainers"] = [copier, *pod.get("initContainers", [])]
    pod.setdefault("volumes", []).append(
        {"name": _LOCAL_VOLUME, "hostPath": {"path": folder, "type": "DirectoryOrCreate"}}
    )
    # What was not copied is a link into the second mount of the PVC.
    main.setdefault("volumeMounts", []).extend([{"name": _LOCAL_VOLUME, "mountPath": str(cache / "hub")}, dict(shared)])


def keep_compile_caches(component: Component, group: WorkerGroup, deployment: ModelDeployment, folder: str) -> None:
    """Points each cache that the user has not placed at the node's `folder`."""
    if not group.gpus or not (variables := _free_variables(group, deployment)):
        return
    pod, main = component.pod, component.main
    user = (pod.get("securityContext", {}) | main.get("securityContext", {})).get("runAsUser")
    key = digest([group.image, user])  # One user could not add to another's folders.
    pod.setdefault("volumes", []).append(
        {"name": _COMPILE_VOLUME, "hostPath": {"path": folder, "type": "DirectoryOrCreate"}}
    )
    main.setdefault("volumeMounts", []).append({"name": _COMPILE_VOLUME, "mountPath": _COMPILE_PATH, "subPath": key})
    main["env"] = [
        *main.get("env", []),
        *({"name": name, "value": f"{_COMPILE_PATH}/{name.lower()}"} for name in variables),
    ]
    if user != 0:
        pod["initContainers"] = [*pod.get("initContainers", []), _opener(group.image, key)]


def _free_variables(group: WorkerGroup, deployment: ModelDeployment) -> list[str]:
    """Returns the cache variables that the component, as the user wrote it, leaves unset."""
    component = next(each for each in worker_components(deployment) if each.name == group.name)
    engine, env = group.options.engine, Container(component, deployment.config_maps).env
    has_root = any(name in env for name in (*_ROOTS, *engine.cache_roots))
    mounts = component.fields.get("volumeMounts", [])
    has_volume = "compilationCache" in component.fields or any(each.get("useAsCompilationCache") for each in mounts)
    if has_root or has_volume or _has_unseen_variables(component, deployment):
        return []
    is_known = image_name_and_tag(group.image) in engine.known_images
    names = (*engine.compile_caches, *(engine.known_image_caches if is_known else ()))
    return [name for name in names if name not in env]


def _has_unseen_variables(component: Component, deployment: ModelDeployment) -> bool:
    """Whether `envFrom` names an object that is not the stack's. A variable in `env` would win over its keys."""
    config_maps = {
        each["configMapRef"].get("name") for each in component.main.get("envFrom", []) if "configMapRef" in each
    }
    return bool(
        config_maps - deployment.config_maps.keys()
        or set(component.env_secrets) - deployment.token_secrets - {STACK_SECRET}
    )


def _opener(image: str, key: str) -> Manifest:
    """An init container that opens the folder to the image's user. The kubelet creates it for root alone."""
    return {
        "name": _COMPILE_VOLUME,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["/bin/sh", "-c", _OPEN_TO_USER, _COMPILE_PATH, key],
        "securityContext": {"runAsUser": 0, "runAsNonRoot": False},
        "volumeMounts": [{"name": _COMPILE_VOLUME, "mountPath": _COMPILE_PATH}],
    }

"""Lets a node's workers load checkpoints from its local disk, so that the node reads each from the PVC only once."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from dynorig_components.manifests.pods import Input, Manifest, hub_folder, literal
from dynorig_components.specs.download import Checkpoint
from dynorig_perf.job.layout import VOLUME, pinned_path

CONTAINER = "local-copy"

# These are added to users' pods, so they have names that no manifest would choose.
_SHARED, _LOCAL = "/dynorig-shared-cache", "/dynorig-local-cache"
_VOLUME = "dynorig-local-cache"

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
    pod: Manifest,
    main: Manifest,
    checkpoints: Sequence[Checkpoint],
    *,
    volume: Input,
    cache: PurePosixPath,
    folder: str,
) -> None:
    """Mounts the node's `folder` over `<cache>/hub`, so the engine's arguments need no change.

    `volume` is the name of the PVC's volume in the pod, and `cache` is where `main` mounts it.
    """
    shared = {"name": volume, "mountPath": _SHARED, "readOnly": True}
    copier = {
        "name": CONTAINER,
        "image": main["image"],
        "imagePullPolicy": "IfNotPresent",
        "command": ["/bin/sh", "-c", literal(SCRIPT), CONTAINER],
        "args": [_SHARED, _LOCAL, *script_arguments(checkpoints)],
        "securityContext": {"runAsUser": 0},
        "volumeMounts": [shared, {"name": _VOLUME, "mountPath": _LOCAL}],
    }
    pod["initContainers"] = [copier, *pod.get("initContainers", [])]
    pod.setdefault("volumes", []).append({"name": _VOLUME, "hostPath": {"path": folder, "type": "DirectoryOrCreate"}})
    # What was not copied is a link into the second mount of the PVC.
    main.setdefault("volumeMounts", []).extend([{"name": _VOLUME, "mountPath": str(cache / "hub")}, dict(shared)])

"""What `measure` samples: the server's own `/metrics`, those of `--metrics`, and the GPUs of `--local-gpus`."""

import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import urlsplit

from dynorig_perf.client import NoReplyError, concurrently, in_background
from dynorig_perf.endpoint import Endpoint
from dynorig_perf.errors import InputError, explain
from dynorig_perf.telemetry.poller import TIMEOUT_SECONDS, MetricsUrl
from dynorig_perf.telemetry.samples import SourceRole

_PATH = "/metrics"


class _Look(NamedTuple):
    """What a page showed before the first point."""

    roles: set[SourceRole]
    problem: str | None


def metrics_url(text: str) -> str:
    """A `--metrics` option, with `/metrics` if it has no path. No message quotes it, as it may hold a password."""
    try:
        url = urlsplit(text.strip())
        is_plain = url.scheme in ("http", "https") and url.hostname and url.port != 0 and "@" not in url.netloc
    except ValueError:
        is_plain = False
    if not is_plain or url.query or not re.fullmatch(r"[!-~]+", text.strip()):
        raise InputError(
            "--metrics takes an http:// or https:// URL with no password or query, such as http://worker:9090/metrics."
        )
    return f"{url.scheme}://{url.netloc.lower()}{url.path if url.path.strip('/') else _PATH}"


def gpu_ids(text: str | None) -> list[str]:
    """The indexes or UUIDs in a `--local-gpus` option."""
    if text is None:
        return []
    ids = list(dict.fromkeys(part.strip() for part in text.split(",")))
    if not all(re.fullmatch(r"\d+|GPU-[\w-]+", each, re.ASCII) for each in ids):
        raise InputError(f"--local-gpus is {text!r}. List indexes or UUIDs as `nvidia-smi -L` shows them, such as 0,1.")
    if not shutil.which("nvidia-smi"):
        raise InputError(
            "--local-gpus needs nvidia-smi, which is not on PATH. Run on the server's machine, or omit it."
        )
    return ids


def metrics_pages(endpoint: Endpoint, given: Sequence[str], note: Callable[[str], None]) -> list[MetricsUrl]:
    """The pages to poll.

    The server's own is left out if it has no known metric, as on a hosted API, or if the given ones show servers of
    its kind. It is then one of those, under another name or behind a load balancer, and would count twice.
    """
    pages = {url: _page(url, endpoint) for url in [endpoint.url + _PATH, *given]}
    looks = dict(zip(pages, concurrently(_first_look, pages.values()), strict=True))
    for url, (_, problem) in looks.items():
        if problem and url in given:
            note(f"--metrics {url} gave no telemetry before the first point. {problem}")
        elif problem and not given:
            note(f"There are no server metrics at {url}. Turn them on, or pass --metrics URL. {problem}")
    named_roles = {role for url in given for role in looks[url].roles}
    return [page for url, page in pages.items() if url in given or looks[url].roles - named_roles]


def _page(url: str, endpoint: Endpoint) -> MetricsUrl:
    """Only a page under the measured URL gets its key and query. Another port or path may be another server's."""
    page = MetricsUrl(url, name=url.partition("://")[2].removesuffix(_PATH), model=endpoint.model)
    is_own = url.startswith(f"{endpoint.url}/") and not re.search(r"\.\.|%", url.removeprefix(endpoint.url))
    return replace(page, api_key=endpoint.api_key, query=endpoint.query) if is_own else page


def _first_look(page: MetricsUrl) -> _Look:
    try:
        # A socket's timeout does not end a reply that keeps trickling in.
        roles = {source.role for source in in_background(page).result(TIMEOUT_SECONDS)}
    except TimeoutError:
        return _Look(set(), f"It does not answer within {TIMEOUT_SECONDS} s.")
    except NoReplyError as error:
        return _Look(set(), f"It does not answer ({error.reason}).")
    except Exception as error:  # Telemetry never fails a run.
        return _Look(set(), explain(error))
    return _Look(roles, None if roles else "It has no metric of vLLM, SGLang, TensorRT-LLM, llama.cpp or Dynamo.")

"""What `measure` samples: the server's own `/metrics`, those of `--metrics`, and the GPUs of `--local-gpus`."""

import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from urllib.parse import urlsplit

from dynorig_perf.client import NoReplyError, concurrently
from dynorig_perf.endpoint import Endpoint
from dynorig_perf.errors import InputError, explain
from dynorig_perf.telemetry.poller import MetricsUrl

_PATH = "/metrics"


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
    """The pages to poll. The server's own is left out if it has no known metric, as on a hosted API."""
    own = endpoint.url + _PATH
    pages = [_page(url, endpoint) for url in dict.fromkeys([own, *given])]
    problems = dict(zip(pages, concurrently(_problem, pages), strict=True))
    for page, problem in problems.items():
        if problem and page.url in given:
            note(f"--metrics {page.url} gave no telemetry before the first point. {problem}")
    if problems[pages[0]] and not given:
        note(f"There are no server metrics at {own}. Turn them on, or pass --metrics URL. {problems[pages[0]]}")
    return [page for page, problem in problems.items() if not problem or page.url in given]


def _page(url: str, endpoint: Endpoint) -> MetricsUrl:
    """Only a page under the measured URL gets its key and query. Another port or path may be another server's."""
    page = MetricsUrl(url, name=url.partition("://")[2].removesuffix(_PATH), model=endpoint.model)
    is_own = url.startswith(f"{endpoint.url}/") and not re.search(r"\.\.|%", url.removeprefix(endpoint.url))
    return replace(page, api_key=endpoint.api_key, query=endpoint.query) if is_own else page


def _problem(page: MetricsUrl) -> str | None:
    try:
        return None if page() else "It has no metric of vLLM, SGLang, TensorRT-LLM, llama.cpp or Dynamo."
    except NoReplyError as error:
        return f"It does not answer ({error.reason})."
    except Exception as error:  # Telemetry never fails a run.
        return explain(error)

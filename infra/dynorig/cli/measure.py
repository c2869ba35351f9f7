"""`dynorig measure`: benchmarks a server that is already running."""

from pathlib import Path
from typing import Annotated

import typer

from dynorig.cli.options import Sets, complete_stack
from dynorig_perf.errors import InputError


def measure(
    url: Annotated[str, typer.Argument(metavar="URL", help="An OpenAI-compatible server or gateway.")],
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The served model. Defaults to the one in /v1/models.")
    ] = None,
    api_key_env: Annotated[
        str | None, typer.Option(metavar="NAME", help="The variable that holds this server's API key.")
    ] = None,
    api_key_header: Annotated[
        str | None, typer.Option(metavar="HEADER", help="Send the key in this header, and not as a bearer token.")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME", help="A Hugging Face repository or a folder. Defaults to the model's.")
    ] = None,
    gpus: Annotated[int | None, typer.Option(min=0, metavar="N", help="How many GPUs serve, for tok/s/GPU.")] = None,
    hourly_usd: Annotated[
        float | None, typer.Option(metavar="USD", help="The hourly price of all of them, for the cost per token.")
    ] = None,
    metrics: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="A worker's Prometheus page, to poll too. Repeatable.")
    ] = None,
    local_gpus: Annotated[
        str | None, typer.Option(metavar="0,1", help="This machine's GPUs that serve, for their power and use.")
    ] = None,
    like: Annotated[
        str | None,
        typer.Option(
            metavar="STACK", help="Use this recipe's benchmark and published rows.", autocompletion=complete_stack
        ),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(
            "--name", metavar="NAME", help="Names the run in results/ and in reports, in place of its model or recipe."
        ),
    ] = None,
    sets: Sets = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where result.json goes, in place of results/NAME/RUN-ID.")
    ] = None,
) -> None:
    """Benchmark a running server, with no cluster and no Pulumi. No key is sent unless you name it."""
    import signal

    from rich.console import Console

    from dynorig.measure import run
    from dynorig.measure.settings import gpu_ids, metrics_url, read_api_key
    from dynorig.progress import Progress
    from dynorig_perf import events
    from dynorig_perf.report.terminal import show
    from dynorig_perf.secrets import redact

    if hourly_usd is not None and not 0 <= hourly_usd < 1e9:
        raise InputError(f"--hourly-usd is {hourly_usd}. Give dollars an hour, such as 113.93.")
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    progress = Progress()

    def log(line: str) -> None:
        event = events.parse(line)
        if not event or event.kind not in (events.EventKind.SERVING, events.EventKind.GPUS_IDLE):
            progress(redact(events.plain(line)))

    key = read_api_key(api_key_env, api_key_header)
    pages, ids = [metrics_url(each) for each in metrics or ()], gpu_ids(local_gpus)
    gpus = len(ids) if ids and gpus is None else gpus
    request = run.MeasureRequest(
        url,
        model,
        tokenizer,
        gpus,
        hourly_usd,
        like,
        sets or (),
        out,
        name=name,
        api_key=key,
        metrics=pages,
        local_gpus=ids,
    )
    measured = run.measure(request, log)
    show([measured.result], Console())
    progress(f"The result is in {measured.folder / 'result.json'}")
    if measured.failure and isinstance(measured.failure.__cause__, KeyboardInterrupt):
        raise KeyboardInterrupt("The finished points are kept.")
    if measured.failure:
        raise measured.failure

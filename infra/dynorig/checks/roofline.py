"""A roofline timing table, from a model's shape and a GPU's peak rates.

The constants are assumptions. Do not fit them to the published results: docs/predict.md uses those as the check.
"""

import math
from dataclasses import dataclass

from dynorig.config.facts import gpu_rates
from dynorig.config.plan import Plan
from dynorig_components.kv_cache import KvSize, kv_size
from dynorig_components.specs.deployment import WorkerGroup
from dynorig_components.specs.model import ModelFacts

_BANDWIDTH_SHARE = 0.7
_COMPUTE_SHARE = 0.5
_STEP_MS = 1.0
_STEP_MS_PER_DOUBLING = 0.6
"""What each doubling of the tensor parallel size adds to a step, for communication."""


@dataclass(frozen=True, kw_only=True)
class Roofline:
    """One worker, on which a step is limited either by memory bandwidth or by compute."""

    model: ModelFacts
    weight_bytes: int
    kv: KvSize
    gpus: int
    memory_gb_per_second: float
    teraflops: dict[int, float]
    draft_tokens: int = 0

    def prefill_ms(self, tokens: float, context: float) -> float:
        """For `tokens` new tokens, each of which attends to `context` earlier ones."""
        return self._step_ms(self._weights_read(tokens), tokens * self._flops_per_token(context))

    def decode_ms(self, requests: float, context: float) -> float:
        tokens = requests * (1 + self.draft_tokens)
        read = self._weights_read(tokens) + requests * self.kv.of(round(context))
        return self._step_ms(read, tokens * self._flops_per_token(context))

    def table(self, *, prefill_context: float, context_length: int, pool_tokens: int) -> dict[str, object]:
        """The arrays that Dynamo's mock engine interpolates. It gives a prefill no context, so that is fixed here."""
        lengths, active = _grid(context_length), _grid(pool_tokens)
        return {
            "prefill_isl": lengths,
            "prefill_ttft_ms": [self.prefill_ms(tokens, prefill_context) for tokens in lengths],
            "decode_active_kv_tokens": active,
            "decode_context_length": lengths,
            "decode_itl": [[self.decode_ms(max(1, total / each), each) for each in lengths] for total in active],
        }

    @property
    def _parameters(self) -> float:
        return (self.model.parameters_billion or 0) * 1e9

    @property
    def _active_share(self) -> float:
        return min(1, (self.model.active_parameters_billion or math.inf) * 1e9 / self._parameters)

    def _weights_read(self, tokens: float) -> float:
        """In a mixture of experts, a step reads only the experts that one of its tokens chooses."""
        return self.weight_bytes * (1 - math.pow(1 - self._active_share, tokens))

    def _flops_per_token(self, context: float) -> float:
        attention = sum(
            4 * layers.count * layers.attention_heads * layers.head_size * min(context, layers.window or context)
            for layers in self.model.layers
        )
        return 2 * self._parameters * self._active_share + attention

    def _step_ms(self, bytes_read: float, flops: float) -> float:
        # A quantized checkpoint keeps some layers wide, so its mean width picks the rate.
        bits = 8 * self.weight_bytes / self._parameters
        peak = self.teraflops[min(self.teraflops, key=lambda width: abs(width - bits))]
        memory = bytes_read / (self.memory_gb_per_second * 1e9 * _BANDWIDTH_SHARE)
        compute = flops / (peak * 1e12 * _COMPUTE_SHARE)
        return 1000 * max(memory, compute) / self.gpus + _STEP_MS + _STEP_MS_PER_DOUBLING * math.log2(self.gpus)


def roofline_of(plan: Plan, group: WorkerGroup, draft_tokens: int = 0) -> Roofline | None:
    """None unless the GPU's peak rates and the model's shape are known."""
    rates, model = gpu_rates(plan.hardware.gpu_product or ""), plan.model_facts(plan.deployment.repository or "")
    if not rates or not group.gpus or not model or not model.parameters_billion:
        return None
    kv, weights = kv_size(model, group.kv_dtype, group.gpus), model.weight_bytes()
    if not kv or not weights:
        return None
    return Roofline(
        model=model,
        weight_bytes=weights,
        kv=kv,
        gpus=group.gpus,
        memory_gb_per_second=rates["memoryGbPerSecond"],
        teraflops=rates["teraflops"],
        draft_tokens=draft_tokens,
    )


def _grid(top: int) -> list[float]:
    """Steps of 25%, which keep linear interpolation within about 1%."""
    return [1.25**step for step in range(math.ceil(math.log(max(2, top), 1.25)) + 1)]

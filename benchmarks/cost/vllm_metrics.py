"""A `/metrics` page like vLLM's: a few live series among 50 KB of histograms."""

from benchmarks.cost.vllm_shapes import KV_TOKENS
from benchmarks.cost.workload import MODEL

_LABELS = f'engine="0",model_name="{MODEL}"'
_BLOCK_TOKENS = 16
_HISTOGRAMS = [
    *(
        f"request_{name}_tokens"
        for name in ("prompt", "generation", "max_num_generation", "params_max", "prefill_kv")
    ),
    *(f"request_{name}_time_seconds" for name in ("queue", "inference", "prefill", "decode")),
    "request_params_n",
    "request_time_per_output_token_seconds",
    "iteration_tokens_total",
    "time_to_first_token_seconds",
    "inter_token_latency_seconds",
    "e2e_request_latency_seconds",
]


def _family(name: str, kind: str, lines: list[str]) -> str:
    head = f"# HELP vllm:{name} The engine's {name.replace('_', ' ')}.\n# TYPE vllm:{name} {kind}\n"
    return head + "".join(f"vllm:{name}{line}\n" for line in lines)


def _single(name: str, kind: str, value: float) -> str:
    return _family(name, kind, [f"{{{_LABELS}}} {float(value)}"])


def _histogram(name: str) -> str:
    bounds = [*(str(round(0.01 * 1.5**step, 2)) for step in range(31)), "+Inf"]
    lines = [f'_bucket{{engine="0",le="{bound}",model_name="{MODEL}"}} 0.0' for bound in bounds]
    lines += [f"_count{{{_LABELS}}} 0.0", f"_sum{{{_LABELS}}} 0.0"]
    return _family(name, "histogram", lines) + _single(f"{name}_created", "gauge", 1.79e9)


_CACHE = (
    f'{{block_size="{_BLOCK_TOKENS}",cache_dtype="auto",enable_prefix_caching="True",engine="0",'
    f'gpu_memory_utilization="0.92",kv_cache_size_tokens="{KV_TOKENS}",num_cpu_blocks="None",'
    f'num_gpu_blocks="{KV_TOKENS // _BLOCK_TOKENS}",num_gpu_blocks_override="None"}} 1.0'
)
_FIXED = "".join(map(_histogram, _HISTOGRAMS)) + _family("cache_config_info", "gauge", [_CACHE])


def page(*, running: int, kv_tokens: int, prompt_tokens: int, output_tokens: int) -> str:
    return (
        _single("num_requests_running", "gauge", running)
        # A mock starts every request at once.
        + _single("num_requests_waiting", "gauge", 0)
        + _single("kv_cache_usage_perc", "gauge", kv_tokens / KV_TOKENS)
        + _single("prefix_cache_queries_total", "counter", prompt_tokens)
        + _single("prefix_cache_hits_total", "counter", 0)
        + _single("num_preemptions_total", "counter", 0)
        + _single("prompt_tokens_total", "counter", prompt_tokens)
        + _single("generation_tokens_total", "counter", output_tokens)
        + _FIXED
    )

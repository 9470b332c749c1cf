"""The `bench_*` functions: warm up, choose a sample count, and return milliseconds a call."""

import functools
import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .rotation import Rotation, reachable_tensors
from .timers import Call, EventTimer, HostTimer, L2Flush, capture, peak_bandwidth, profiled_times

_PROBE_SAMPLES = 3
_ROTATION_MEMORY_IN_L2S = 32


def bench_gpu_time(
    fn: Callable[..., Any],
    dry_run_iters: int | None = None,
    repeat_iters: int | None = None,
    dry_run_time_ms: float = 25,
    repeat_time_ms: float = 100,
    *,
    sleep_after_run: bool = False,
    enable_cupti: bool = False,
    use_cuda_graph: bool = False,
    num_iters_within_graph: int = 10,
    input_args: Sequence[Any] = (),
    input_kwargs: dict[str, Any] | None = None,
    cold_l2_cache: bool = True,
    aggregate_op: Callable[[Sequence[float]], float] = max,
    scratch: Any = (),
) -> list[float]:
    """Samples of the GPU time of `fn(*input_args, **input_kwargs)`, in milliseconds a call.

    Args:
        dry_run_iters: Warm-up samples. By default, as many as fit in `dry_run_time_ms`.
        repeat_iters: Samples to return. By default, as many as fit in `repeat_time_ms`.
        sleep_after_run: Let the GPU idle after each sample, so that it stays off its power limit.
        enable_cupti: Take times from CUPTI's kernel records instead of from CUDA events.
        use_cuda_graph: Time replays of a CUDA graph of `num_iters_within_graph` calls, or of one
            call with `enable_cupti`.
        cold_l2_cache: Flush L2 before each sample. The calls within a graph also rotate through
            copies of the inputs. Where that cannot keep them cold, as when tensors hide in a
            closure, the graph holds fewer calls and a warning says so.
        aggregate_op: Combines the ranks' times when `torch.distributed` is initialised.
        scratch: Tensors, or objects that hold them, that may stay warm and are never copied.
    """
    _require_at_least(0, dry_run_iters=dry_run_iters, dry_run_time_ms=dry_run_time_ms)
    _require_at_least(0, repeat_time_ms=repeat_time_ms)
    _require_at_least(1, repeat_iters=repeat_iters, num_iters_within_graph=num_iters_within_graph)
    inputs = _as_inputs(input_args, input_kwargs)
    device = _device_of(inputs, fn)
    with torch.cuda.device(device):
        flush = L2Flush(device) if cold_l2_cache else None
        call = _bind(fn, inputs)
        call()
        if use_cuda_graph and not enable_cupti:
            rotation = Rotation(inputs, device, scratch)
            timer = _graph_timer(fn, rotation, num_iters_within_graph, flush)
        else:
            call = capture([call], 1).replay if use_cuda_graph else call
            timer = EventTimer(call, flush)

        probe = _Probe.of(timer)
        for _ in range(probe.count(dry_run_iters, dry_run_time_ms)):
            timer.sample()
        timer.collect()
        samples = probe.count(repeat_iters, repeat_time_ms)
        rest = probe.rest if sleep_after_run else lambda: None
        if enable_cupti:
            return _across_ranks(profiled_times(call, flush, samples, rest), aggregate_op)
        for _ in range(samples):
            timer.sample()
            rest()
        return _across_ranks(timer.collect(), aggregate_op)


def bench_gpu_time_with_cuda_event(
    fn: Callable[..., Any], *args: Any, **options: Any
) -> list[float]:
    """`bench_gpu_time` of isolated calls, each between two CUDA events."""
    return bench_gpu_time(fn, *args, enable_cupti=False, use_cuda_graph=False, **options)


def bench_gpu_time_with_cupti(fn: Callable[..., Any], *args: Any, **options: Any) -> list[float]:
    """`bench_gpu_time` of isolated calls, from their first kernel's start to their last's end."""
    return bench_gpu_time(fn, *args, enable_cupti=True, **options)


def bench_gpu_time_with_cudagraph(
    fn: Callable[..., Any],
    dry_run_iters: int | None = None,
    repeat_iters: int | None = None,
    dry_run_time_ms: float = 25,
    repeat_time_ms: float = 100,
    num_iters_within_graph: int = 10,
    **options: Any,
) -> list[float]:
    """`bench_gpu_time` of back-to-back calls in a CUDA graph."""
    counts = (dry_run_iters, repeat_iters, dry_run_time_ms, repeat_time_ms)
    options["num_iters_within_graph"] = num_iters_within_graph
    return bench_gpu_time(fn, *counts, enable_cupti=False, use_cuda_graph=True, **options)


def bench_host_time(
    fn: Callable[..., Any],
    repeat_iters: int = 50,
    *,
    calls_per_burst: int = 200,
    input_args: Sequence[Any] = (),
    input_kwargs: dict[str, Any] | None = None,
) -> list[float]:
    """Samples of the host's time in `fn(*input_args, **input_kwargs)`, in milliseconds a call.

    A sample is the wall clock over a burst of calls that starts on an idle GPU and does not wait
    for it. A burst must fit CUDA's launch queue of about a thousand kernels, or it times the GPU.
    """
    _require_at_least(1, repeat_iters=repeat_iters, calls_per_burst=calls_per_burst)
    timer = HostTimer(_bind(fn, _as_inputs(input_args, input_kwargs)), calls_per_burst)
    for _ in range(1 + repeat_iters):
        timer.sample()
    return timer.collect()[1:]


@dataclass
class _Probe:
    """What a sample costs on the wall clock, flush included, on the slowest rank."""

    milliseconds: float

    @classmethod
    def of(cls, timer: EventTimer) -> "_Probe":
        costs = []
        for _ in range(_PROBE_SAMPLES):
            start = time.perf_counter()
            timer.sample()
            timer.collect()
            costs.append((time.perf_counter() - start) * 1e3)
        # Ranks must agree on their counts, or an fn that communicates would hang.
        return cls(_across_ranks([min(costs)], max)[0])

    def count(self, iters: int | None, time_ms: float) -> int:
        return max(1, int(time_ms / self.milliseconds)) if iters is None else iters

    def rest(self) -> None:
        torch.cuda.synchronize()
        time.sleep(min(1.0, 5 * self.milliseconds / 1e3))


def _graph_timer(
    fn: Callable[..., Any], rotation: Rotation, calls: int, flush: Call | None
) -> EventTimer:
    def timer_of(sets: list[Any], count: int) -> EventTimer:
        bound = [_bind(fn, inputs) for inputs in itertools.islice(itertools.cycle(sets), count)]
        graph = capture(bound, live_results=len(sets) - 1)

        def replay(keep_alive: Any = sets) -> None:
            graph.replay()

        return EventTimer(replay, flush, count)

    if flush is None or calls == 1:
        return timer_of(rotation.sets(1), calls)
    hidden = rotation.hidden_tensors(fn)
    if hidden or not rotation.bytes_viewed:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in hidden[:3])
        _warn_of_fewer_calls(
            1,
            f"fn reaches tensors ({shapes}) that cannot be copied. Pass them in input_args or "
            "input_kwargs, or name them in scratch"
            if hidden
            else "input_args and input_kwargs hold no CUDA tensor to rotate",
        )
        return timer_of(rotation.sets(1), 1)

    l2_bytes = torch.cuda.get_device_properties(None).L2_cache_size
    memory_limit = min(_ROTATION_MEMORY_IN_L2S * l2_bytes, torch.cuda.mem_get_info()[0] // 2)
    set_count, planned_calls = rotation.plan(calls, l2_bytes, memory_limit)
    if planned_calls < calls:
        _warn_of_fewer_calls(planned_calls, "more copies of the inputs would take too much memory")
    sets = rotation.sets(set_count)
    timer = timer_of(sets, planned_calls)
    if set_count == planned_calls:
        return timer
    # Reuse is cold only if fn streams through its inputs, which a sliding window does not.
    for _ in range(_PROBE_SAMPLES):
        timer.sample()
    seconds_between_uses = set_count * statistics.median(timer.collect()) / 1e3
    if _across_ranks([seconds_between_uses * peak_bandwidth() / l2_bytes], min)[0] >= 3:
        return timer
    _warn_of_fewer_calls(set_count, "fn reads too little of its inputs to evict them from L2")
    return timer_of(sets, set_count)


def _warn_of_fewer_calls(calls: int, reason: str) -> None:
    warnings.warn(
        f"To keep L2 cold the graph holds {calls} call(s), so its launch weighs more: {reason}.",
        stacklevel=4,
    )


def _as_inputs(args: Sequence[Any], kwargs: dict[str, Any] | None) -> tuple[Any, Any]:
    if isinstance(args, torch.Tensor):
        raise TypeError("input_args is a tensor; it must be a tuple of arguments, as in (x,)")
    return tuple(args), dict(kwargs or {})


def _bind(fn: Callable[..., Any], inputs: tuple[Any, Any]) -> Call:
    args, kwargs = inputs
    return functools.partial(fn, *args, **kwargs)


def _device_of(inputs: Any, fn: Any) -> torch.device:
    if not torch.cuda.is_available():
        raise RuntimeError("Timing on the GPU needs a CUDA device, and PyTorch sees none")
    tensors = itertools.chain(reachable_tensors(inputs), reachable_tensors(fn))
    devices = (tensor.device for tensor in tensors if tensor.is_cuda)
    return next(devices, None) or torch.device("cuda", torch.cuda.current_device())


def _across_ranks(values: list[float], op: Callable[[Sequence[float]], float]) -> list[float]:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return values
    by_rank: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(by_rank, values)
    return [op(sample) for sample in zip(*by_rank, strict=True)]


def _require_at_least(least: int, **arguments: float | None) -> None:
    for name, value in arguments.items():
        if value is not None and not value >= least:
            raise ValueError(f"{name} is {value}; it must be at least {least}")

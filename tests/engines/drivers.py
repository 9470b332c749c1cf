"""Serves prompts on an unedited engine, and records what each step computed.

`python -m tests.engines.drivers ENGINE FOLDER` runs once in a process, as the engines do. The
folder has a checkpoint and `rounds.pt`, and the record goes to `ENGINE.pt` beside them.
"""

import sys
from pathlib import Path
from unittest import mock

import torch

from benchmarks.problems import qwen3
from flashinfer_lite.jit import cache

CHUNK_TOKENS = 320
MOST_REQUESTS, MOST_TOKENS = 16, 2048


def spy_on(owner, name):
    function = getattr(owner, name)
    return mock.patch.object(owner, name, autospec=True, side_effect=function).start()


class Engine:
    """`serve` gives a list of steps for each prompt. A step covers the positions start:end."""

    def __init__(self):
        self.replay = spy_on(torch.cuda.CUDAGraph, "replay")

    def record(self, spans, logits, tokens):
        """`spans` has (the request's number, start, end) for each row of the logits."""
        for (request, start, end), row, token in zip(spans, logits, tokens, strict=True):
            step = {"start": start, "end": end, "logits": row, "token": token}
            self.steps.setdefault(request, []).append(step | {"in_graph": self.replay.called})
        self.replay.reset_mock()

    def serve(self, prompts, new_tokens, sampling):
        self.steps = {}
        self.generate(prompts, new_tokens, sampling)
        torch.cuda.synchronize()
        return [
            [step | {"logits": step["logits"].cpu(), "token": int(step["token"])} for step in steps]
            for _, steps in sorted(self.steps.items())
        ]


class MiniSglang(Engine):
    def __init__(self, folder, backend):
        super().__init__()
        from minisgl.llm import LLM

        self.llm = LLM(
            folder,
            attention_backend=backend,
            max_extend_tokens=CHUNK_TOKENS,
            max_running_req=MOST_REQUESTS,
            cuda_graph_bs=[1, 4, 8],
            page_size=1 if backend == "fi" else 16,
            num_page_override=8192,
        )
        engine = self.llm.engine
        forward, sample = engine.forward_batch, spy_on(engine.sampler, "sample")

        def recorded(batch, arguments):
            spans = [(r.uid, r.cached_len, r.device_len) for r in batch.reqs]
            output = forward(batch, arguments)
            # Copies stay on the device, so that the engine's scheduling still overlaps its steps.
            logits = sample.call_args.args[0].to(torch.float32, copy=True)
            self.record(spans, logits, output.next_tokens_gpu)
            return output

        engine.forward_batch = recorded

    def generate(self, prompts, new_tokens, sampling):
        from minisgl.core import SamplingParams

        self.llm.generate(prompts, [SamplingParams(max_tokens=n, **sampling) for n in new_tokens])


class NanoVllm(Engine):
    def __init__(self, folder):
        super().__init__()
        from nanovllm import LLM

        # It takes this share of the whole GPU, less what any process already uses.
        free, total = torch.cuda.mem_get_info()
        self.llm = LLM(
            folder,
            max_num_batched_tokens=CHUNK_TOKENS,
            max_num_seqs=MOST_REQUESTS,
            max_model_len=MOST_TOKENS,
            gpu_memory_utilization=1 - 0.8 * free / total,
        )
        runner = self.llm.model_runner
        run, sample = runner.run, spy_on(runner.sampler, "forward")

        def recorded(sequences, is_prefill):
            spans = [
                (s.seq_id, s.num_cached_tokens, s.num_cached_tokens + s.num_scheduled_tokens)
                for s in sequences
            ]
            tokens = run(sequences, is_prefill)
            self.record(spans, sample.call_args.args[0].float(), tokens)
            return tokens

        runner.run = recorded

    def generate(self, prompts, new_tokens, sampling):
        from nanovllm import SamplingParams

        # It samples with PyTorch alone, and has neither filters nor a greedy mode.
        options = [SamplingParams(max_tokens=n) for n in new_tokens]
        self.llm.generate(prompts, options, use_tqdm=False)


def main(name, folder):
    qwen3.use_private_process_group()
    built = spy_on(cache, "library")
    package, _, backend = name.partition("-")
    engine = MiniSglang(folder, backend) if package == "minisgl" else NanoVllm(folder)
    rounds = [engine.serve(**each) for each in torch.load(Path(folder, "rounds.pt"))]
    stood_in = [
        x for n, x in sys.modules.items() if n.split(".")[0] in ("flashinfer", "flash_attn")
    ]
    record = {
        "rounds": rounds,
        "libraries": [call.args[0].name for call in built.call_args_list],
        "real_files": [vars(x)["__file__"] for x in stood_in if vars(x).get("__file__")],
    }
    torch.save(record, Path(folder, f"{name}.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])

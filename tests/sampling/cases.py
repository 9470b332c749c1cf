"""Sampling's calls for the tests of every operator. Each has a seed, so that it can be repeated.

Each task and type of row is a library to build, so the tests keep to those that are listed here.
"""

import torch

import flashinfer_lite as fl
from tests.support.checking import BF16, F16, F32, randn
from tests.support.running import Call

DRAWN = [("probs", F32), ("logits", F32), ("logits", BF16)]
WRITTEN = [("probs", F32), ("probs", BF16), ("logits", F16), ("logits", F32)]
IN_SCRATCH = 900_001  # Shared memory cannot hold the summary of so many tokens.
ROWS, RESULTS = 3, 5


def as_kind(logits, kind, dtype):
    return (logits if kind == "logits" else logits.softmax(-1).nan_to_num(0)).to(dtype)


def sample(kind, rows, top_k=-1, top_p=1.0, min_p=None, **options):
    if min_p is not None:
        return fl.min_p_sampling_from_probs(rows, min_p, **options)
    return getattr(fl, f"top_k_top_p_sampling_from_{kind}")(rows, top_k, top_p, **options)


TENSORS = {
    "top_k": lambda: torch.randint(2, 4, [ROWS]),
    "top_p": lambda: torch.rand(ROWS) / 2 + 0.4,
    "min_p": lambda: torch.rand(ROWS) / 10,
    "indices": lambda: torch.randint(ROWS, [RESULTS], dtype=torch.int32),
    "seed": lambda: torch.randint(2**62, [RESULTS]),
    "offset": lambda: torch.randint(99, [RESULTS]),
    "temperature": lambda: torch.rand(RESULTS) + 0.5,
    "out": lambda: torch.full([RESULTS], -7),
    "logprob_out": lambda: torch.full([RESULTS], 7.0),
    "kept_logprob_out": lambda: torch.full([RESULTS], 7.0),
}
OF_A_DRAW = "indices", "seed", "offset", "out"


def case(function, *tensors, vocabulary=1000, dtype=F32, change=lambda x: x, **options):
    kind = "logits" if "logits" in function.__name__ else "probs"

    def make(device):
        rows = as_kind(change(randn((ROWS, vocabulary), F32, device)), kind, dtype)
        given = {name: TENSORS[name]().to(device) for name in tensors}
        return Call(function, {kind: rows} | given | options)

    return make


def softmax(device):
    arguments = {"logits": randn((ROWS, 1000), F16, device)}
    arguments["temperature"] = torch.rand(ROWS).add(0.5).to(device)
    return Call(fl.softmax, arguments | {"out": torch.full((ROWS, 1000), 7.0, device=device)})


def chain(vocabulary=1000):
    def make(device):
        target = randn((ROWS, 5, vocabulary), F32, device).softmax(-1)
        drafted = randn((ROWS, 4, vocabulary), F32, device).softmax(-1)
        drafted[0] = target[0, :4]  # These all pass, so the counts always change.
        drafted[1] = 1e9  # None of these does, and the target has nothing beyond them.
        indices = {
            "draft_token_ids": torch.randint(vocabulary, (ROWS, 4)),
            "maybe_output_accepted_token_num": torch.randint(9, [ROWS], dtype=torch.int32),
            "maybe_output_emitted_draft_token_num": torch.randint(9, [ROWS]),
            "seed": torch.randint(2**62, [ROWS]),
            "offset": torch.randint(99, [ROWS]),
        }
        arguments = {"draft_probs": drafted, "target_probs": target}
        arguments |= {name: x.to(device) for name, x in indices.items()}
        return Call(fl.chain_speculative_sampling, arguments)

    return make


CALLS = {
    "softmax": softmax,
    "sampling_from_probs": case(fl.sampling_from_probs, *OF_A_DRAW, return_valid=True),
    "sampling_from_logits": case(fl.sampling_from_logits, *OF_A_DRAW, "temperature", "logprob_out"),
    "top_k_sampling_from_probs": case(fl.top_k_sampling_from_probs, *OF_A_DRAW, "top_k"),
    "top_p_sampling_from_probs": case(fl.top_p_sampling_from_probs, *OF_A_DRAW, "top_p"),
    "min_p_sampling_from_probs": case(fl.min_p_sampling_from_probs, *OF_A_DRAW, "min_p"),
    "top_k_top_p_sampling_from_probs": case(
        fl.top_k_top_p_sampling_from_probs, *OF_A_DRAW, "top_k", "top_p", filter_apply_order="joint"
    ),
    "top_k_top_p_sampling_from_logits": case(
        fl.top_k_top_p_sampling_from_logits,
        *(name for name in TENSORS if name != "min_p"),
        vocabulary=8192,
        dtype=BF16,
    ),
    "top_k_renorm_probs": case(fl.top_k_renorm_probs, "top_k"),
    "top_p_renorm_probs": case(fl.top_p_renorm_probs, "top_p"),
    "top_k_mask_logits": case(fl.top_k_mask_logits, "top_k", dtype=F16),
    "chain_speculative_sampling": chain(),
}

DRAW_PATHS = {
    "shortlist": {"top_k": 20},
    "shortlist overflow": {"top_k": 20, "change": lambda x: x.sort().values},
    "histogram": {"top_k": 700},
    "rejection": {"top_k": 700, "filter_apply_order": "joint"},
    "greedy": {"top_k": 0},
}
# Rows of 8192 tokens and more are shared by a cluster.
ROW_PATHS = {"one block": 8000, "cluster": 16384, "strided": 16387, "scratch": IN_SCRATCH}
KERNEL_PATHS = {
    **{
        f"sampling {path} {row}": case(
            fl.top_k_top_p_sampling_from_logits,
            vocabulary=ROW_PATHS[row],
            **{"top_p": 0.5, "seed": 1, "check_nan": True} | options,
            **{"return_logprob": True, "return_kept_logprob": True},
        )
        for path, options in DRAW_PATHS.items()
        for row in (ROW_PATHS if path == "histogram" else ["one block", "cluster"])
    },
    **{
        f"sampling top_p_renorm {row}": case(fl.top_p_renorm_probs, "top_p", vocabulary=vocabulary)
        for row, vocabulary in ROW_PATHS.items()
    },
    "sampling top_k_renorm histogram": case(fl.top_k_renorm_probs, vocabulary=16384, top_k=700),
    "sampling chain cluster": chain(16384),
    "sampling chain strided": chain(1001),
}
TRACED = ["softmax", "top_k_top_p_sampling_from_logits", "chain_speculative_sampling"]

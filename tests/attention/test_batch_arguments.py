"""Bad batches: arguments that the binding refuses, and metadata values that fail loudly."""

import re

import pytest
import torch

from tests.support.bad_arguments import assert_refused, changed, every_other_column, zeros
from tests.support.calls import CALLS
from tests.support.checking import BF16, E4M3, F16
from tests.support.running import run_in_new_process


def ints(*shape):
    return zeros(*shape, dtype=torch.int32)


# For each call: (argument, its bad value or a function of the arguments).
# "batch decode" has 6 requests, and the other batch calls but "batch padded" have 9.
BAD_ARGUMENTS = {
    "batch decode": [
        changed("q", lambda q: q[:5]),
        changed("q", lambda q: q[0]),
        changed("q", lambda q: q[:5, None]),
        changed("k", lambda k: k[:, :1]),
        changed("k", lambda k: k[:, 0]),
        changed("block_tables", lambda table: table[0]),
        changed("block_tables", lambda table: table.float()),
        changed("block_tables", lambda table: table.short()),
        changed("kv_lens", lambda lens: lens[:5]),
        changed("kv_lens", lambda lens: lens.float()),
        ("kv_lens", None),
        ("kv_indptr", ints(7)),
        ("page_indices", ints(7)),
        ("last_page_len", ints(6)),
        ("kv_starts", ints(6)),
        ("kv_ends", ints(6)),
        ("mask_indptr", ints(7)),
        ("q_scale", zeros(2)),
        ("k_scale", zeros(8)),
        ("v_scale", zeros(3)),
        ("o_scale", zeros(2)),
        ("max_q_len", 1.5),
        ("max_q_len", ints()),
    ],
    "batch mixed": [
        changed("q", lambda q: q[:, :7]),
        changed("q", every_other_column),
        changed("k", lambda k: k.to(BF16)),
        changed("k", lambda k: k[..., :64]),
        changed("k", every_other_column),
        changed("v", lambda v: v[1:]),
        changed("v", lambda v: v[:, :8]),
        changed("v", lambda v: v.to(E4M3)),
        changed("q_indptr", lambda indptr: indptr[:-1]),
        changed("q_indptr", lambda indptr: indptr[None]),
        changed("q_indptr", lambda indptr: indptr.double()),
        changed("out", lambda out: out[1:]),
        ("out", lambda given: given["q"]),
        ("lse", zeros(9, 8)),
        ("kv_layout", "NDH"),
        ("window_left", -2),
        ("sinks", zeros(2)),
        ("max_q_len", -1),
        ("tree_mask", zeros(9, 150, dtype=torch.bool)),
        ("tree_mask", lambda given: zeros(len(given["q"]), 150)(given)),
    ],
    "batch warp": [
        changed("page_indices", lambda indices: indices[None]),
        changed("last_page_len", lambda last: last[:8]),
        ("last_page_len", None),
        ("kv_lens", ints(9)),
        ("kv_indptr", None),
        ("kv_indptr", ints(0)),
    ],
    "batch ragged": [
        changed("packed_custom_mask", lambda mask: mask.bool()),
        changed("packed_custom_mask", every_other_column),
        changed("mask_indptr", lambda indptr: indptr[:8]),
        ("mask_indptr", None),
        ("custom_mask", zeros(100, dtype=torch.bool)),
        ("last_page_len", ints(9)),
        ("kv_starts", ints(9)),
    ],
    "batch padded": [
        changed("kv_starts", lambda starts: starts[:1]),
        changed("kv_ends", lambda ends: ends[:1]),
        ("kv_lens", ints(2)),
    ],
    "mla decode": [
        changed("q_nope", lambda q: q[..., :256]),
        changed("q_nope", lambda q: q.float()),
        changed("q_pe", lambda q: q[:, :8]),
        changed("q_pe", lambda q: q.to(BF16)),
        changed("q_pe", every_other_column),
        changed("ckv", lambda ckv: ckv[..., :256]),
        changed("ckv", lambda ckv: ckv.to(E4M3)),
        changed("ckv", lambda ckv: ckv[0]),
        changed("kpe", lambda kpe: kpe[1:]),
        changed("kpe", lambda kpe: kpe[..., :32]),
        ("block_tables", None),
        ("kv_lens", None),
        ("v_scale", zeros(16)),
        ("sinks", zeros(8)),
        ("out", zeros(6, 16, 576, dtype=F16)),
        ("lse", zeros(16, 6)),
    ],
}


@pytest.mark.parametrize(
    "name, argument, value",
    [
        pytest.param(name, *row, id=f"{name}-{row[0]}")
        for name, rows in BAD_ARGUMENTS.items()
        for row in rows
    ],
)
def test_bad_argument(name, argument, value):
    call = CALLS[name]("cpu")
    assert_refused(call, {argument: value(call.arguments) if callable(value) else value}, argument)


# (call, argument, index, value). Each GPU case costs a process, so the GPU gets the first list.
BAD_VALUES_EVERYWHERE = [
    ("batch decode", "block_tables", (3, 100), 10**6),
    ("batch decode", "kv_lens", 1, -1),
    ("batch stream-K", "kv_lens", 1, -1),
    ("batch mixed", "block_tables", (1, 2), -1),
    ("batch mixed", "kv_lens", 1, 10**6),
    ("batch mixed", "q_indptr", 9, 10**4),
    ("batch ragged grid", "kv_lens", 1, 10**6),
    ("batch cluster grid", "q_indptr", 2, 0),
    ("batch shared prefix", "kv_lens", 1, 10**6),
    ("batch one launch", "q_indptr", 2, 0),
    ("batch warp", "kv_indptr", 9, 10**6),
    ("batch ragged", "mask_indptr", 1, 10**6),
    ("batch padded", "kv_ends", 0, 1),
    ("mla decode", "block_tables", (3, 20), 10**6),
]
BAD_VALUES = [
    *BAD_VALUES_EVERYWHERE,
    ("batch mixed", "q_indptr", 0, -1),
    ("batch one launch", "q_indptr", 9, 10**4),
    ("batch warp", "page_indices", 3, 10**6),
    ("batch warp", "last_page_len", 0, 2),
    ("batch warp", "last_page_len", 0, -1),
    ("batch ragged", "kv_indptr", 9, 10**6),
    ("batch ragged", "kv_lens", 0, 706),
    ("batch ragged", "mask_indptr", 0, -1),
    ("batch padded", "kv_starts", 0, -1),
    ("batch padded", "kv_ends", 1, 712),
    ("mla mixed", "kv_lens", 0, 703),
]


@pytest.mark.parametrize("name, argument, index, value", BAD_VALUES, ids=str)
def test_a_bad_value_raises_on_the_cpu(name, argument, index, value):
    call = CALLS[name]("cpu")
    call.arguments[argument][index] = value
    assert_refused(call, {}, argument, str(value))


def test_a_tree_mask_that_is_too_narrow():
    call = CALLS["batch padded"]("cpu")
    assert_refused(call, {"tree_mask": call.arguments["tree_mask"][:, :3]}, "tree_mask", "3")


@pytest.mark.gpu
@pytest.mark.parametrize("name, argument, index, value", BAD_VALUES_EVERYWHERE, ids=str)
def test_a_bad_value_fails_on_the_device(name, argument, index, value):
    result = run_in_new_process(f"""
from tests.support.calls import CALLS
call = CALLS[{name!r}]("cuda")
call.arguments[{argument!r}][{index}] = {value}
call()
torch.cuda.synchronize()
""")
    assert result.returncode != 0, "nothing failed"
    # An assert or a trap, and not the illegal address of a stray read.
    errors = "device-side assert|launch failure|illegal instruction"
    assert re.search(f"CUDA error.*({errors})", result.stderr), result.stderr[-600:]
    place = ", ".join(map(str, index)) if isinstance(index, tuple) else index
    told = rf"flashinfer_lite: .*{argument}\[{place}\] is {value} in request \d+; expected"
    assert re.search(told, result.stderr), result.stderr[-600:]


@pytest.mark.gpu
def test_a_process_that_goes_on_is_told_of_a_bad_value_too():
    result = run_in_new_process("""
import os, time
from tests.support.calls import CALLS
call = CALLS["batch one launch"]("cuda")
call.arguments["block_tables"][1, 2] = -1
call()
for step in torch.cuda.synchronize, call:
    try:
        step()
    except RuntimeError as error:
        print(error, flush=True)
time.sleep(0.5)
os._exit(0)
""")
    assert result.stderr.count("block_tables[1, 2] is -1 in request 1") == 1, result.stderr[-600:]

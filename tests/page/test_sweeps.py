"""Random cache writes and batches, against loops in Python."""

import pytest
import torch

import flashinfer_lite as fl
from tests.page.cases import Append, offsets_of
from tests.support.checking import E4M3, F16, assert_no_faults, describe, poisoned, stray_writes
from tests.support.running import planned
from tests.support.sweeping import sweep


@pytest.mark.parametrize("types", [(F16, F16), (F16, E4M3), (E4M3, E4M3)], ids=str)
@sweep
def test_append(draw, device, types):
    lengths = [draw.randint(0, 40) for _ in range(draw.randint(1, 6))]
    heads, stacked = draw.one_of(None, 1, 2, 5), draw.flip()
    dims = [draw.head_dim(), draw.head_dim()]
    form = {"layout": draw.one_of("NHD", "HND"), "page_size": draw.one_of(None, 1, 5, 16)}
    if heads is None:
        form = {"page_size": form["page_size"] or 64}
    elif stacked:
        dims[1] = dims[0]
    problem = Append(
        *(device, [(draw.randint(0, n), n) for n in lengths], heads, dims, types),
        **form | {"stacked": stacked, "padding": draw.randint(0, 3), "index": draw.index_type()},
    )
    problem.arguments = draw.laid_out(problem.arguments)
    with planned(**draw.some_of(sm_count=1)):
        problem.check()


@sweep
def test_batch_indices_and_positions(draw, device):
    new = [draw.one_of(0, 1, 1, draw.length()) for _ in range(draw.one_of(0, 1, 7, 300))]
    lengths = [count + draw.randint(0, 9999) for count in new]
    before, after = draw.one_of(0, 0, 3), draw.one_of(0, 0, 200)
    expected = [(-1, 0)] * before
    expected += [(b, p) for b, n in enumerate(lengths) for p in range(n - new[b], n)]
    expected += [(-1, 0)] * after
    indptr = draw.strided(offsets_of(new, device, draw.index_type()) + before)
    lengths = draw.strided(torch.tensor(lengths, dtype=draw.index_type(), device=device))
    outputs = {
        name: poisoned([len(expected)], draw.index_type(), device, [draw.randint(1, 2)])
        for name in draw.some_of(batch_indices=None, positions=None)
    }
    results = fl.get_batch_indices_positions(indptr, lengths, len(expected), **outputs)
    assert list(zip(*(x.tolist() for x in results), strict=True)) == expected
    for name, x in zip(["batch_indices", "positions"], results, strict=True):
        assert x is outputs[name] if name in outputs else x.dtype == torch.int32
    assert_no_faults(describe(outputs), *map(stray_writes, outputs, outputs.values()))


@sweep
def test_seq_lens(draw, device):
    size = draw.one_of(1, 5, 64)
    lengths = [draw.one_of(0, draw.length()) for _ in range(draw.one_of(0, 1, 7, 300))]
    indptr = offsets_of([-(-n // size) for n in lengths], device, draw.index_type())
    last = [n and (n - 1) % size + 1 for n in lengths]
    last = torch.tensor(last, dtype=draw.index_type(), device=device)
    result = fl.get_seq_lens(draw.strided(indptr), draw.strided(last), size)
    assert result.tolist() == lengths
    assert result.dtype == torch.promote_types(indptr.dtype, last.dtype)

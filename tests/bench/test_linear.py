"""The checks of the benchmarks of `linear`, with our package standing in for FlashInfer."""

import pytest

import flashinfer_lite
from benchmarks import ours
from benchmarks.harness.measure import LARGEST_ERROR
from benchmarks.peers import flashinfer, flashinfer_modules, pytorch
from benchmarks.problems.linear import DecodeLayer, Product
from tests.bench.test_problems import POOL, error_of

LAYER = DecodeLayer(256, 512, heads=4, kv_heads=2, batch=3, keys=40)


def test_the_check_of_a_product_catches_a_wrong_result():
    problem = Product(3, 40, 64)
    for contender in ours.linear(problem), pytorch.linear(problem):
        assert error_of(contender) < 0.01
        assert error_of(contender, lambda x: x.flip(-1)) > LARGEST_ERROR


def test_both_forms_of_a_layer_pass_its_check(monkeypatch):
    monkeypatch.setattr(flashinfer_modules, "load", lambda: flashinfer_lite)
    for contender in ours.decode_layer(LAYER), *flashinfer.decode_layer(LAYER):
        assert error_of(contender) < 0.02


@pytest.mark.parametrize(
    "step, wrong",
    [("rope_append", lambda *_, **__: None), ("batch_attention", lambda q, *_, **__: 0 * q)],
)
def test_the_check_of_a_layer_catches_a_missing_step(monkeypatch, step, wrong):
    monkeypatch.setattr(flashinfer_lite, step, wrong)
    assert error_of(ours.decode_layer(LAYER)) > LARGEST_ERROR


def test_layers_share_no_weight_or_cache():
    layers = [t for (t,) in POOL.input_sets(LAYER, 2)]
    tensors = [x for t in layers for x in (t.qkv, t.output, t.gate_up, t.down, *t.caches)]
    assert len({x.data_ptr() for x in tensors}) == 12

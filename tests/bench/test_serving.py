"""The random serving steps are ones that an engine could make, and a seed decides them."""

from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import serving
from benchmarks.harness.spec import select
from benchmarks.problems import steps
from benchmarks.problems.batch import TABLE_KEYS


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 10**6), st.integers(0, 49))
def test_a_step_is_valid_and_repeatable(seed, index):
    step = steps.draw(seed, index)
    requests = step.problem.requests
    assert step == steps.draw.__wrapped__(seed, index)
    assert requests.decode == (step.kind == "decode") and requests.most_keys == TABLE_KEYS
    for keys, queries in zip(requests.keys, requests.queries, strict=True):
        assert keys >= queries >= 1 if keys else queries == requests.decode


def test_the_default_steps_have_every_kind_of_input():
    drawn = [steps.draw(0, index) for index in range(50)]
    assert {step.kind for step in drawn} == set(steps.KINDS)
    assert {step.problem.requests.page_size for step in drawn} == {1, 16, 64}
    assert {step.problem.form.kv_dtype for step in drawn} == {None, "e4m3"}
    assert {step.problem.form.head_dims[0] for step in drawn} == {64, 128, 256}
    assert {0 in step.problem.requests.keys for step in drawn} == {False, True}


def test_another_seed_gives_other_steps_and_each_label_describes_its_own():
    (both,) = select(serving.BENCHMARKS, [("-b", "serving_steps"), ("-a", "seed=[0,7]")])
    assert len({label.partition(": ")[2] for label in both.cells()}) == 100

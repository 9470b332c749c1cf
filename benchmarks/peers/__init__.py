"""The libraries that we are measured against, one to a module, and the floors."""

from ..harness.spec import Contender
from ..problems.attention import Attention
from ..problems.batch import Batch
from ..problems.mla import Absorbed
from ..problems.norm import Norm
from . import flash_attention_3, flash_mla, flashinfer, pytorch, triton


def single(problem: Attention) -> list[Contender]:
    peers = (flashinfer, flash_attention_3, pytorch)
    fixed_length = [flash_attention_3.fixed_single(problem)] if problem.queries else []
    return [*(contender for peer in peers for contender in peer.single(problem)), *fixed_length]


def batch(problem: Batch) -> list[Contender]:
    return [*flashinfer.batch(problem), *flash_attention_3.batch(problem)]


def absorbed(problem: Absorbed) -> list[Contender]:
    peers = (flashinfer, flash_attention_3, flash_mla)
    return [contender for peer in peers for contender in peer.absorbed(problem)]


def norm(problem: Norm) -> list[Contender]:
    return [peer.norm(problem) for peer in (flashinfer, pytorch, triton)]

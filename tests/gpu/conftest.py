import itertools
import sys

import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_compiler():
    """All layers share one limit on compiled shapes, which a few tests together would reach."""
    yield
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def _attend(*tensors, query_starts, key_starts):
    queries, keys, values = (x.float().transpose(0, 1) for x in tensors)
    spans = zip(itertools.pairwise(query_starts.tolist()), itertools.pairwise(key_starts.tolist()), strict=True)
    visible = torch.block_diag(*(torch.ones(q_end - q, k_end - k) for (q, q_end), (k, k_end) in spans))
    return queries, keys, values, (queries @ keys.mT * keys.shape[-1] ** -0.5 + visible.log()).softmax(dim=-1)


def _forward(q, k, v, query_starts, key_starts, *_, **__):
    _, _, values, weights = _attend(q, k, v, query_starts=query_starts, key_starts=key_starts)
    output = torch.empty_like(q).copy_((weights @ values).transpose(0, 1))
    return output, torch.zeros(q.shape[1], len(q)), *(torch.empty(0) for _ in range(3))


def _backward(direction, q, k, v, output, logsumexp, query_starts, key_starts, *_, **__):
    queries, keys, values, weights = _attend(q, k, v, query_starts=query_starts, key_starts=key_starts)
    direction = direction.float().transpose(0, 1)
    of_weights = direction @ values.mT
    of_scores = weights * (of_weights - (weights * of_weights).sum(dim=-1, keepdim=True)) * keys.shape[-1] ** -0.5
    gradients = of_scores @ keys, of_scores.mT @ queries, weights.mT @ direction
    return tuple(torch.empty_like(x).copy_(each.transpose(0, 1)) for x, each in zip((q, k, v), gradients, strict=True))


@pytest.fixture(scope="module")
def flash_on_a_cpu():
    """Plain maths for the two flash kernels, so that a rehearsal still goes through torch's own `varlen_attn`."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _forward, "CPU")
    library.impl("_flash_attention_backward", _backward, "CPU")
    yield library

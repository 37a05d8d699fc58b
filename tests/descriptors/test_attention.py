"""The per-head bfloat16 attention kernel, compared with PyTorch's."""

import pytest
from helpers.references import compute_relative_error

torch = pytest.importorskip("torch", reason='needs the extra "deep"')
attention = pytest.importorskip("voc_fv.descriptors.pretrained.attention")
functional = torch.nn.functional


@pytest.fixture
def query_key_value(rng):
    """Tensors of shape (1, 3 heads, 40 tokens, 16). The keys have a large mean, as in a trained network."""
    query, key, value = torch.from_numpy(rng.standard_normal((3, 1, 3, 40, 16))).bfloat16()
    return query, key + 20, value


@pytest.mark.parametrize("options", [{}, {"scale": 0.1, "attn_mask": None, "dropout_p": 0.0, "is_causal": False}])
def test_per_head_attention_matches_pytorch(query_key_value, options):
    expected = functional.scaled_dot_product_attention(*(tensor.double() for tensor in query_key_value), **options)
    with attention.PerHeadAttentionMode():
        actual = functional.scaled_dot_product_attention(*query_key_value, **options)
    assert torch.equal(actual, attention.compute_attention_per_head(*query_key_value, options.get("scale")))
    assert compute_relative_error(actual.double().numpy(), expected.numpy()) < 0.01


def test_masked_or_batched_attention_falls_back_to_pytorch(query_key_value):
    mask = torch.ones(40, 40, dtype=torch.bool).triu()
    batched_tensors = [tensor.transpose(0, 1) for tensor in query_key_value]
    for args, options in [
        (query_key_value, {"attn_mask": mask}),
        ((*query_key_value, mask), {}),
        (query_key_value, {"is_causal": True}),
        (batched_tensors, {}),
    ]:
        expected = functional.scaled_dot_product_attention(*args, **options)
        with attention.PerHeadAttentionMode():
            assert torch.equal(functional.scaled_dot_product_attention(*args, **options), expected)

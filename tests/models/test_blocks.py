"""Each block against the paper's equations, written out one head at a time."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from modcap.models.decoders.lstm import AttentionLSTM
from modcap.models.decoders.packed import CrossMHA, MaskMHA, Packing
from modcap.models.decoders.transformer import SemanticTransformer, Transformer
from modcap.models.encoders.attention import CMSA, PMSA, Vanilla
from modcap.models.encoders.encoder import Encoder, grid_positions
from modcap.models.encoders.fusion import FeatureFusion, Parallel
from modcap.models.layers import attend
from modcap.testing import random_visual


def attention(q, k, v, size, visible=None):
    heads = []
    for qi, ki, vi in zip(q.split(size, 1), k.split(size, 1), v.split(size, 1), strict=True):
        weights = (qi @ ki.T / size**0.5).exp() * (1 if visible is None else visible)
        heads.append(weights / weights.sum(1, keepdim=True) @ vi)
    return torch.cat(heads, 1)


def test_pmsa_is_equations_2_to_4():
    block, x = PMSA(12, num_heads=3), torch.randn(2, 6, 12)
    q, k, v = (x[1] @ w.T for w in block.qkv.weight.chunk(3))
    assert_close(block(x, 2, 3)[1], attention(q, k, v, 4) @ block.out.weight.T)


def test_vanilla_is_torchs_self_attention():
    block, reference, x = Vanilla(12, 3), torch.nn.MultiheadAttention(12, 3, batch_first=True), torch.randn(2, 6, 12)
    reference.in_proj_weight, reference.in_proj_bias, reference.out_proj = block.qkv.weight, block.qkv.bias, block.out
    assert_close(block(x, 2, 3), reference(x, x, x)[0])


@pytest.mark.parametrize(("num_heads", "positions_per_head"), [(None, 7), (7, 7), (1, 49), (5, 10)])
def test_cmsa_is_equations_5_to_7(num_heads, positions_per_head):
    block, x = CMSA(12, num_heads), torch.randn(2, 49, 12)
    f = x[1].T
    assert_close(block(x, 7, 7)[1], attention(f, f, f, positions_per_head).T @ block.out.weight.T)


def test_feature_fusion_is_equations_8_to_11():
    fusion, p, c = FeatureFusion(8, reduction=2), torch.randn(3, 6, 8), torch.randn(3, 6, 8)
    for parameter in fusion.parameters():
        torch.nn.init.normal_(parameter)

    def bn(z, norm):
        z = (z - z.mean((0, 2, 3), keepdim=True)) / (z.var((0, 2, 3), correction=0, keepdim=True) + 1e-5).sqrt()
        return z * norm.weight[:, None, None] + norm.bias[:, None, None]

    def context(z, layers):
        z = bn(F.conv2d(z, layers[0].weight[..., None, None]), layers[1]).relu()
        return bn(F.conv2d(z, layers[3].weight[..., None, None]), layers[4])

    pm, cm = p.mT.reshape(3, 8, 2, 3), c.mT.reshape(3, 8, 2, 3)
    z = pm + cm
    m = (context(z, fusion.local_context) + context(z.mean((2, 3), keepdim=True), fusion.global_context)).sigmoid()
    assert_close(fusion(p, c), (m * pm + (1 - m) * cm).flatten(2).mT, atol=1e-4, rtol=1e-4)


def test_a_batch_of_one_trains_and_leaves_the_global_statistics_alone():
    fusion, x = FeatureFusion(8).train(), torch.randn(1, 6, 8)
    fusion(x, 2 * x).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in fusion.parameters())
    assert_close(fusion.global_context[1].running_var, torch.ones(2))


def test_parallel_sums_or_gates_its_branches():
    p, c, x = PMSA(8, 2), CMSA(8), torch.randn(2, 6, 8)
    assert_close(Parallel(8, [p, c], "sum")(x, 2, 3), p(x, 2, 3) + c(x, 2, 3))
    gated = Parallel(8, [p, c], "FF")
    assert_close(gated(x, 2, 3), gated.gates[0](p(x, 2, 3), c(x, 2, 3)))


def test_smask_mha_is_equations_13_to_16():
    block, words, features = MaskMHA(12, 3), torch.randn(4, 12), torch.randn(1, 6, 12)
    both = torch.cat([features[0].mean(0, keepdim=True), words])
    wq, wk, wv = (lambda x, i=i: x @ block.qkv.weight.chunk(3)[i].T + block.qkv.bias.chunk(3)[i] for i in range(3))
    visible = torch.tensor([[1, 1, 0, 0, 0], [1, 1, 1, 0, 0], [1, 1, 1, 1, 0], [1, 1, 1, 1, 1]])
    past = block.begin(SemanticTransformer(12, 5, num_heads=3).prefix(features, None))
    assert_close(block(words, Packing(1, 4), past)[0], block.out(attention(wq(words), wk(both), wv(both), 4, visible)))


def test_cross_mha_is_equations_17_to_19():
    block, words, features = CrossMHA(12, 3), torch.randn(4, 5, 12), torch.randn(2, 6, 12)
    result = block(words.flatten(0, 1), Packing(4, 5), block.remember(features), None).view(4, 5, 12)
    k, v = block.key_value(features[1]).chunk(2, dim=1)
    assert_close(result[2], block.out(attention(block.query(words[2]), k, v, 4)))


@pytest.mark.parametrize(("kind", "sees_image"), [(SemanticTransformer, True), (Transformer, False)])
def test_only_the_semantic_decoder_sees_the_image_without_cross_attention(kind, sees_image):
    decoder, tokens = kind(32, 9).eval(), torch.tensor([[1, 5, 6]] * 2)
    torch.nn.init.zeros_(decoder.layers[0].cross_attention.out.weight)
    first, second = decoder(random_visual(2), tokens)
    assert ((first - second).abs().amax(dim=1) > 1e-4).tolist() == [sees_image] * 3


def test_positions_encode_row_and_column():
    encoding = grid_positions(2, 3, 8, torch.device("cpu"))
    angles = torch.tensor([1, 0.01, 2, 0.02])  # Row 1 and column 2, each at two rates.
    assert_close(encoding[5], torch.stack([angles.sin(), angles.cos()], dim=1).flatten())
    visual = random_visual(dim=8)
    with_positions, without = (Encoder(8, 8, positional=flag).eval()(visual).grid for flag in (True, False))
    assert_close(with_positions - without, encoding.expand(3, -1, -1))


def test_recorded_attention_is_what_cross_mha_uses():
    block, words, features = CrossMHA(12, 1), torch.randn(6, 12), torch.randn(1, 4, 12)
    inputs = words, Packing(2, 3), block.remember(features), torch.tensor([[True, False, True, True]])
    maps = []
    block(*inputs, maps)
    weights = maps[0].flatten(0, 1)
    assert_close(block(*inputs), block.out(weights @ inputs[2][1][0, 0]))
    assert not weights[:, 1].any()


def test_the_lstm_decoder_is_equations_7_to_11():
    decoder, visual = AttentionLSTM(8, 9, 8, 8, num_heads=2).eval(), random_visual(3, 8, regions=True)
    tokens = torch.tensor([[1, 4, 5, 6]] * 3)

    def lstm(own, inputs, *steady):
        reference = torch.nn.LSTM(inputs.shape[1], 8)
        reference.weight_ih_l0 = torch.nn.Parameter(torch.cat([own.input.weight, *steady], dim=1))
        reference.bias_ih_l0 = own.input.bias
        reference.weight_hh_l0, reference.bias_hh_l0 = own.recurrent.weight, torch.nn.Parameter(torch.zeros(32))
        return reference(inputs)[0]

    def look(block, query, features):
        return block.out(attention(block.query(query), *block.key_value(features).chunk(2, dim=1), 4))

    words, grid, regions = decoder.embedding(tokens[1]), visual.grid[1], visual.regions[1, :2]
    semantics, _ = decoder.semantic(words, Packing(1, 4), decoder.semantic.begin(1))
    inputs = torch.cat([words, semantics, grid.mean(0).expand(4, -1)], dim=1)
    h = decoder.first_norm(lstm(decoder.first, inputs, decoder.first_image.weight))
    seen = look(decoder.attentions["top_down"], h, grid), look(decoder.attentions["bottom_up"], h, regions)
    expected = decoder.classifier(decoder.second_norm(lstm(decoder.second, torch.cat([*seen, h], 1))))
    assert_close(decoder(visual, tokens)[1], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("queries", [3, 40], ids=["a step of a search", "narrow heads"])
@torch.no_grad()
def test_attend_gives_what_the_fused_kernel_does(queries):
    query, key, value = torch.randn(2, 4, queries, 7), torch.randn(2, 4, 9, 7), torch.randn(2, 4, 9, 7)
    assert_close(attend(query, key, value), F.scaled_dot_product_attention(query, key, value))

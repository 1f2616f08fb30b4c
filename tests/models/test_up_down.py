import torch
from torch.testing import assert_close

from modcap.models.decoders.up_down import UpDown
from modcap.testing import random_visual


def test_it_follows_the_papers_equations_for_one_caption_at_a_time():
    decoder, visual = UpDown(8, 12).eval(), random_visual(2, 8, regions=True)
    tokens = torch.tensor([[1, 4, 9], [1, 6, 6], [1, 8, 5], [1, 5, 7]])
    features = torch.cat([visual.grid[1], visual.regions[1, visual.mask[1]]])
    look, first, second, logits, maps = decoder.look, None, (torch.zeros(8), torch.zeros(8)), [], []
    for token in tokens[3]:
        first = decoder.attention_lstm(torch.cat([second[0], features.mean(dim=0), decoder.embedding(token)]), first)
        query = decoder.attention_norm(first[0])
        weights = torch.cat([look.score(torch.tanh(look.key(v) + look.query(query))) for v in features]).softmax(0)
        second = decoder.language_lstm(torch.cat([weights @ features, query]), second)
        logits.append(decoder.classifier(decoder.language_norm(second[0])))
        maps.append(weights)
    assert_close(decoder(visual, tokens)[3], torch.stack(logits))
    assert_close(decoder.attention(visual, tokens)[3, :, : len(features)], torch.stack(maps))

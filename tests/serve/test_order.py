import numpy as np

from modcap.serve.review import order
from modcap.serve.review.order import pick, weights


def clusters(sizes):
    """Each image's cluster, and embeddings that all share one large offset, as a backbone's do."""
    labels = np.repeat(range(len(sizes)), sizes)
    return labels, 5 + np.eye(16)[labels] + np.random.default_rng(0).normal(0, 0.002, (len(labels), 16))


def test_every_kind_comes_before_a_second_of_any_and_a_checked_kind_comes_last():
    labels, embeddings = clusters([12, 10, 8, 6, 1])
    assert labels[pick(embeddings, np.ones(37), embeddings[:0], 5)].tolist() == [0, 1, 2, 3, 4]
    assert labels[pick(embeddings, np.ones(37), embeddings[:1], 4)].tolist() == [1, 2, 3, 4]
    assert sorted(pick(embeddings, np.ones(37), embeddings[:0], 99)) == list(range(37))


def test_of_equal_kinds_the_unfamiliar_and_then_the_doubtful_come_first():
    labels, embeddings = clusters([5, 5, 5])
    weight = weights(np.array([0.9, 0.2, 0.9])[labels], labels == 2)
    assert labels[pick(embeddings, weight, embeddings[:0], 3)].tolist() == [2, 1, 0]


def test_each_pick_is_the_one_that_adds_most():
    generator = np.random.default_rng(0)
    embeddings, weight = generator.normal(size=(33, 6)), generator.uniform(1, 3, 30)
    unit = (embeddings - embeddings.mean(axis=0)) / np.sqrt(
        embeddings.var(axis=0) + 0.01 * embeddings.var(axis=0).mean()
    )
    unit /= np.linalg.norm(unit, axis=1, keepdims=True)
    stands_for, chosen = np.maximum(unit[:30] @ unit.T, 0) ** 2, [30, 31, 32]
    for _ in range(10):
        chosen.append(max(range(30), key=lambda row: weight @ stands_for[:, [*chosen, row]].max(axis=1)))
    assert pick(embeddings[:30], weight, embeddings[30:], 10) == chosen[3:]


def test_the_page_lists_the_picks_then_the_rest_then_the_checked(start, folder, captioner, monkeypatch):
    (folder / "broken.png").write_bytes(b"")
    client = start(folder)
    client.captioned()
    client.check(client.find()[0], "a field")
    done, *rest = captioner.stream(sorted(folder.glob("[01]*.png")), embedding=True)
    weight = weights(np.array([c.confidence for c in rest]), np.zeros(11))
    picks = pick(np.stack([c.embedding for c in rest]), weight, done.embedding[None], 3)
    monkeypatch.setattr(order, "MAX_PICKS", 3)
    rows = [*picks, *(row for row in np.argsort(-weight) if row not in picks)]
    names = [*(f"{row + 1:02}.png" for row in rows), "broken.png", "00.png"]
    assert [item["name"] for item in client.find(order="worth")] == names
    monkeypatch.setattr(order, "MAX_COMPARED", 4)
    assert sorted(item["name"] for item in client.find(order="worth")) == sorted(names)

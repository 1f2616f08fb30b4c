import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.cider.cider import Cider

from modcap.text.cider_vectors import CiderVectors

# So few words that n-grams repeat within a caption, which is where CIDEr-D clips.
CAPTION = st.lists(st.sampled_from(["red", "boat", "sea"]), min_size=1, max_size=14).map(" ".join)
CANDIDATE = st.lists(st.sampled_from(["red", "boat", "sea", "unseen"]), min_size=1, max_size=14).map(" ".join)


@given(st.lists(st.lists(CAPTION, min_size=1, max_size=3), min_size=2, max_size=6), CANDIDATE)
def test_the_dot_product_is_pycocoevalcaps_cider(references, candidate):
    vectors = CiderVectors(references)
    found = (vectors.of_images @ vectors.of_candidates(["boat", candidate]).T).toarray()[:, 1]
    _, expected = Cider().compute_score(dict(enumerate(references)), {n: [candidate] for n in range(len(references))})
    np.testing.assert_allclose(found, expected, atol=1e-4)

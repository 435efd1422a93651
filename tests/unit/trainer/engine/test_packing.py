import numpy
from hypothesis import given
from hypothesis import strategies as st

from slurmtune_trainer.engine.packing import ForwardRequest, pack, packed_size, schedule

# Few kinds of block, so that rows often start alike, hold each other whole, or are equal.
rows = st.lists(st.sampled_from([[1] * 9, [2] * 20, [1, 3], [4]]), min_size=1, max_size=5).map(numpy.concatenate)


@st.composite
def requests(draw):
    tokens = draw(rows)
    return ForwardRequest(
        tokens, numpy.array(sorted(draw(st.sets(st.integers(0, len(tokens) - 1), min_size=1, max_size=3))))
    )


groups = st.lists(st.lists(requests(), min_size=1, max_size=2), max_size=9)


@given(groups, st.integers(0, 200), st.booleans())
def test_every_row_can_be_read_back_from_its_pack_and_no_pack_exceeds_its_budget(groups, budget, share):
    prefix, batches, _ = schedule(groups, budget, share=share, may_hoist_prefix=True)
    assert sorted(index for batch in batches for index in batch) == [*range(len(groups))]
    for batch in batches:
        own = [request for index in batch for request in groups[index]]
        packed = pack(own, len(prefix), share=share)
        tokens, positions = numpy.append(prefix, packed.tokens), numpy.append(range(len(prefix)), packed.positions)
        for request, path in zip(own, packed.kv_indices, strict=True):
            assert tokens[path].tolist() == request.tokens.tolist()
            assert positions[path].tolist() == [*range(len(path))]
        assert packed.logit_indices.min() >= 0
        assert packed.positions[packed.logit_indices].tolist() == [
            logit_positions for request in own for logit_positions in request.logit_positions
        ]
        assert len(packed.tokens) <= packed_size(own, len(prefix), share=share)
        assert len(batch) == 1 or packed_size(own, len(prefix), share=share) <= budget
        assert share or len(packed.tokens) == sum(len(request.tokens) for request in own)


def test_the_two_answers_of_a_pair_share_their_prompt():
    pair = [ForwardRequest(numpy.array([*range(50), *answer]), numpy.array([49, 50])) for answer in ([7, 8], [9])]
    assert len(pack(pair, share=True).tokens) == 53

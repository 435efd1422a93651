import numpy
from hypothesis import given
from hypothesis import strategies as st

from slurmtune_trainer.fast.packs import Ask, pack, room, schedule

# Few kinds of block, so that rows often start alike, hold each other whole, or are equal.
rows = st.lists(st.sampled_from([[1] * 9, [2] * 20, [1, 3], [4]]), min_size=1, max_size=5).map(numpy.concatenate)


@st.composite
def asks(draw):
    tokens = draw(rows)
    return Ask(tokens, numpy.array(sorted(draw(st.sets(st.integers(0, len(tokens) - 1), min_size=1, max_size=3)))))


groups = st.lists(st.lists(asks(), min_size=1, max_size=2), max_size=9)


@given(groups, st.integers(0, 200), st.booleans())
def test_every_row_can_be_read_back_from_its_pack_and_no_pack_exceeds_its_budget(groups, budget, share):
    stem, batches, _ = schedule(groups, budget, share=share, may_have_stem=True)
    assert sorted(index for batch in batches for index in batch) == [*range(len(groups))]
    for batch in batches:
        own = [ask for index in batch for ask in groups[index]]
        packed = pack(own, len(stem), share=share)
        tokens, positions = numpy.append(stem, packed.tokens), numpy.append(range(len(stem)), packed.positions)
        for ask, path in zip(own, packed.paths, strict=True):
            assert tokens[path].tolist() == ask.tokens.tolist()
            assert positions[path].tolist() == [*range(len(path))]
        assert packed.picks.min() >= 0
        assert packed.positions[packed.picks].tolist() == [at for ask in own for at in ask.at]
        assert len(packed.tokens) <= room(own, len(stem), share=share)
        assert len(batch) == 1 or room(own, len(stem), share=share) <= budget
        assert share or len(packed.tokens) == sum(len(ask.tokens) for ask in own)


def test_the_two_answers_of_a_pair_share_their_prompt():
    pair = [Ask(numpy.array([*range(50), *answer]), numpy.array([49, 50])) for answer in ([7, 8], [9])]
    assert len(pack(pair, share=True).tokens) == 53

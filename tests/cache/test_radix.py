"""Page hashes and the order of eviction."""

import pytest

from baton.cache.hashing import PageFormat, PageHasher
from baton.cache.radix import RadixCache

FORMAT = {"weights": "w", "config": "c", "dtype": "bfloat16", "page_size": 2, "layout": "l"}


def hashes(tokens, salt="", **changes):
    return PageHasher(PageFormat(**FORMAT | changes)).extend([], tokens, salt)


def use(cache, tokens):
    keys = hashes(tokens)
    pages = cache.match(keys)
    cache.hold(pages)
    for key in keys[len(pages) :]:
        pages += cache.allocate(1)
        cache.publish(pages[-1], key)
    cache.release(pages)


def test_a_hash_covers_whole_pages_and_all_before_them():
    assert hashes([1, 2, 3, 4, 5]) == hashes([1, 2, 3, 4])
    assert hashes([1, 2, 3, 4])[1] != hashes([0, 2, 3, 4])[1]
    assert PageHasher(PageFormat(**FORMAT)).extend(hashes([1, 2]), [1, 2, 3, 4], "") == hashes(
        [1, 2, 3, 4]
    )


@pytest.mark.parametrize("field", ["weights", "config", "dtype", "layout", "salt"])
def test_whatever_changes_a_pages_bytes_changes_its_hash(field):
    assert hashes([1, 2], **{field: "other"}) != hashes([1, 2])


def test_the_least_recently_used_leaf_goes_first():
    cache, older, newer = RadixCache(5, groups=1), [1, 1, 2, 2, 3, 3], [1, 1, 4, 4]
    use(cache, older)
    use(cache, newer)
    use(cache, [5, 5, 6, 6])
    assert [len(cache.match(hashes(tokens))) for tokens in (older, newer)] == [2, 2]


def test_a_page_computed_twice_is_kept_once():
    cache, [key] = RadixCache(4, groups=2), hashes([1, 2])
    twins = cache.allocate(2)
    for page in twins:
        cache.publish(page, key)
    cache.release(twins)
    assert (cache.free, cache.evictable) == (3, 1)

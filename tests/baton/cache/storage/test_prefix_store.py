"""A store that is too small for a prefix keeps its beginning, which is usable by itself."""

from types import SimpleNamespace

import numpy as np

from baton.cache.host.pool import HostPool
from baton.cache.pool import PageRange
from baton.cache.spec import FullAttentionSpec, KVCacheGroup
from baton.cache.storage.files import FileBackend
from baton.cache.storage.format import BLOCK_TOKENS, EntryCodec
from baton.cache.storage.prefix_store import PrefixStore


def test_a_prefix_that_is_larger_than_the_store_keeps_its_beginning(tmp_path):
    tokens = np.arange(40 * BLOCK_TOKENS, dtype=np.int32)
    # An entry of this group takes 4 KiB on disk.
    group = KVCacheGroup("full", FullAttentionSpec(), 2, 2, 3, "bfloat16", BLOCK_TOKENS)
    page_ranges = [PageRange(range(len(tokens)), np.arange(40, dtype=np.int32), BLOCK_TOKENS)]
    store = PrefixStore(
        FileBackend(tmp_path, 20 * 4096), EntryCodec("weights", HostPool([group], [40]))
    )
    store.save(SimpleNamespace(tokens=tokens, salt="", page_ranges=page_ranges, draft_kv=()))
    assert store.match_length(tokens, "") >= 10 * BLOCK_TOKENS

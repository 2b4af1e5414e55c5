"""Runs a HiSparse layer on any backend, and checks it against a plain Python model."""

from collections import OrderedDict
from random import Random

import numpy as np
import torch
from msgspec.structs import replace

from baton.cache.quantization import KVCodec
from baton.cache.spec import FullAttentionSpec, KVCacheGroup
from baton.hisparse.buffers import SUMMARY_SPREAD, HotBufferManager
from baton.hisparse.config import HiSparseConfig
from baton.kernels.interface import BatchLimits, ForwardBatch, LatentSource
from baton.kernels.params import (
    AttentionParams,
    CacheLayer,
    IndexerParams,
    KVScales,
    LatentAttentionParams,
    RopeParams,
)
from baton.kernels.reference import rowwise
from baton.kernels.reference.kv_quantization import dequantize_kv
from baton.runner.forward_batch import stack_block_tables
from baton.runner.request_states import InputSpan
from baton.scheduler.plan import Drafts
from tests.support.cpu import rope

PAGE, WIDTH, NUM_REQUESTS, VOCABULARY = 16, 32, 3, 4096


class Lru:
    """The model of one hot buffer."""

    def __init__(self, capacity, items):
        self.capacity, self.items = capacity, OrderedDict.fromkeys(items[-capacity:])

    def step(self, selected, new_item, is_new):
        """Swaps in the `selected` items and the new row's item. Returns the hits and misses."""
        for item in [item for item in self.items if item in selected]:
            self.items.move_to_end(item)
        missed = [item for item in selected if item not in self.items]
        extra = [new_item] * (new_item not in selected and len(selected) < self.capacity)
        for item in missed + extra:
            if len(self.items) == self.capacity:
                self.items.popitem(last=False)
            self.items[item] = None
        misses = len(missed) - (is_new and new_item in missed)
        return len(selected) - misses, misses


class Rig:
    """Runs random requests that start, decode, jump forward and finish, and checks every step.

    With `kind` "rows", two layers share a selection that the test imposes. With "heads" (K and V)
    or "latent", a single layer selects pages by their summaries. A decode span has up to `drafts`
    drafts, of which a random number are accepted.
    """

    def __init__(self, backend, kind, top_k, capacity, *, longest, codec="", seed=0, drafts=0):
        self.random, self.kind, self.longest = Random(seed), kind, longest
        self.backend, self.device, self.drafts = backend, backend.device, drafts
        self.kv_heads, self.heads = (2, 6) if kind == "heads" else (1, 3)
        parts = ("k", "v") if kind == "heads" else ("latent",)
        group = KVCacheGroup(
            "hisparse", FullAttentionSpec(), 2, self.kv_heads, WIDTH, "float32", PAGE, parts
        )
        self.group = group.quantized(KVCodec.for_head(codec, WIDTH)) if codec else group
        self.layers = [0, 1] if kind == "rows" else [1]
        self.size = 1 if kind == "rows" else PAGE
        counts, max_num_spans = (NUM_REQUESTS, NUM_REQUESTS * drafts), NUM_REQUESTS * (2 + drafts)
        self.config = HiSparseConfig(
            0, kind == "rows", self.size, top_k, capacity, 1, 4 * longest, *counts
        )
        pages = NUM_REQUESTS * group.pages_for(longest)
        self.buffers = HotBufferManager(self.config, max_num_spans)
        self.pool = self.buffers.create_pool(backend, 0, self.group, pages)
        self.tables = (
            np.random.default_rng(seed)
            .permutation(pages)
            .astype(np.int32)
            .reshape(NUM_REQUESTS, -1)
        )
        self.lengths, self.models, self.totals = [0] * NUM_REQUESTS, {}, np.zeros(2, int)
        self.draft_totals = np.zeros(2, int)  # the drafts' part of the hits and misses in `totals`
        self._first_drafts = {}  # by request: the position of its latest chain's first draft
        generator = torch.Generator().manual_seed(seed)
        columns = (self.heads + len(parts) * self.kv_heads) * WIDTH
        self.inputs = torch.randn(VOCABULARY, columns, generator=generator)
        self.scales = torch.ones(2, self.kv_heads, WIDTH)
        if codec and kind == "heads":
            self.scales += torch.rand(self.scales.shape, generator=generator)
        self.rope, self.tokens = rope(WIDTH, longest), [None] * NUM_REQUESTS
        limits = BatchLimits(NUM_REQUESTS * longest, max_num_spans, longest)
        self.imposed = torch.zeros(
            limits.max_num_tokens, top_k, dtype=torch.int32, device=self.device
        )
        self._table = backend.pack(self.inputs)
        self._operands = self.rope.to(self.device), KVScales(*self.scales.to(self.device))
        self.run = backend.compile(self._forward, limits)

    def play(self, steps):
        for _ in range(steps):
            req_indices = self.random.sample(
                range(NUM_REQUESTS), self.random.randint(1, NUM_REQUESTS)
            )
            self.step([span for req_index in req_indices for span in self._spans(req_index)])
        return self.totals

    def step(self, spans):
        where = [(span, position) for span in spans for position in range(span.start, span.end)]
        selected = [self._impose(row, position) for row, (_, position) in enumerate(where)]
        starts = np.cumsum([0, *(span.end - span.start for span in spans)]).astype(np.int32)
        tokens = torch.tensor([span.tokens[at] for span, at in where], dtype=torch.int32)
        batch = ForwardBatch(
            tokens.to(self.device),
            starts,
            np.array([span.end for span in spans], np.int32),
            [stack_block_tables(spans, 0, self.group)[0]],
            starts[1:] - 1,
        )
        batch = self.buffers.before_forward(batch, spans)
        out = self.run(batch).cpu()
        read_stats = self.buffers.after_forward(spans)
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        counts = np.column_stack([read_stats()[f"hisparse_{name}"] for name in ("hits", "misses")])
        for index, span in enumerate(spans):
            is_draft = index > 0 and span.drafts and spans[index - 1].drafts is span.drafts
            is_buffered = batch.hisparse_buffers[index] >= 0
            assert is_buffered or not span.drafts
            count = self._look_up if is_draft else self._swap if is_buffered else None
            expected = self._check(span, selected[starts[index + 1] - 1], count, out[index])
            assert counts[index].tolist() == expected.tolist()
            self.totals += expected
            self.draft_totals += expected * bool(is_draft)

    def _spans(self, req_index):
        random, start = self.random, self.lengths[req_index]
        is_first = not start or start + 20 > self.longest or random.random() < 0.03
        if is_first:
            start, self.models[req_index] = 0, None
            self.tokens[req_index] = np.array(
                random.sample(range(VOCABULARY), self.longest), np.int32
            )
        count = (
            random.randint(2, self.longest - 20) if is_first else random.choice([1] * 8 + [2, 19])
        )
        end = self.lengths[req_index] = start + count
        cut = random.randint(start + 1, end) if random.random() < 0.3 else end
        shared = self.tokens[req_index], False, 1, [self.tables[req_index]], None
        if count == 1 and self.drafts:
            return self._chain(InputSpan(req_index, start, end, *shared))
        if self.drafts:
            self.tokens[req_index][start:end] = random.sample(range(VOCABULARY), count)
        return [
            InputSpan(req_index, first, last, *shared, is_first=is_first and not first)
            for first, last in ((start, cut), (cut, end))
            if last > first
        ]

    def _chain(self, span):
        """Returns a decode span and its drafts. Their tokens replace those of rejected drafts."""
        count = self.random.randint(0, self.drafts)
        if size := self.buffers.chain_layout().block_size:
            count = min(count, -span.end % size)
        span.tokens[span.start : span.end + count] = self.random.sample(
            range(VOCABULARY), 1 + count
        )
        span.drafts, self._first_drafts[span.req_index] = Drafts(count), span.end
        self.lengths[span.req_index] += self.random.randint(0, count)
        return [replace(span, start=n, end=n + 1) for n in range(span.start, span.end + count)]

    def _impose(self, row, position):
        """Selects rows in place of an indexer. It favors recent rows, so that some are hits."""
        if self.kind != "rows":
            return None
        reach = self.random.choice([2 * self.config.buffer_items, position + 1])
        among = range(position + 1)[-reach:]
        selected = sorted(self.random.sample(among, min(len(among), self.config.top_k_items)))
        self.imposed[row, : len(selected)] = torch.tensor(selected, dtype=torch.int32)
        return selected

    def _forward(self, ops):
        x = ops.embed(self._table)
        if self.kind == "heads":
            table, scales = self._operands
            shape = self.heads, self.kv_heads, WIDTH, 0.3, table
            layer = AttentionParams(0, 1, *shape, kv_scales=scales if self.group.codec_id else None)
            return ops.keep_logits_rows(ops.attention(x, layer, self.pool))
        (q, row), outs = ops.split(x, [self.heads * WIDTH, WIDTH]), []
        for layer in self.layers:
            ops.write_cache(ops.scale(row, 1 + layer), CacheLayer(0, layer), self.pool)
            source = LatentSource(
                CacheLayer(0, layer), self.pool, selection=self._selection(ops, q)
            )
            outs.append(
                ops.latent_attention(q, LatentAttentionParams(self.heads, WIDTH, 0.3), [source])
            )
        return ops.keep_logits_rows(ops.concat(outs))

    def _selection(self, ops, q):
        if self.kind != "rows":
            return None
        if type(ops).__name__ == "OpTracer":
            return IndexerParams(CacheLayer(1, 0), 1, self.config.top_k_items)
        if type(ops).__name__ == "CudaOps":
            return self.imposed[: len(q)]
        from baton.kernels.cpu.ops.latent.record import CpuSelection

        return CpuSelection(self.imposed, 1)

    def _check(self, span, imposed, count, out):
        """Checks a span's output, and returns the expected numbers of hit and missed rows.

        `count` gives those of one layer and head, and is None if the span uses no buffer.
        """
        cached, counts = self._on_host(span), np.zeros(2, int)
        q = self._input(span)[-1:, : self.heads * WIDTH]
        if self.kind == "heads":
            q = rowwise.apply_rope(q, torch.tensor([span.end - 1]), RopeParams(self.rope, WIDTH))
        q, outs = q.view(self.kv_heads, -1, WIDTH) * 0.3, []
        for layer in self.layers:
            for head, own in enumerate(cached[:, layer]):
                keys, values = own[0] * self.scales[0, head], own[-1] * self.scales[1, head]
                items = imposed or self._choose(q[head], keys, bool(count))
                seen = np.flatnonzero(np.isin(np.arange(span.end) // self.size, items))
                outs.append((q[head] @ keys[seen].T).softmax(-1) @ values[seen])
                if count:
                    counts += count(span, layer, head, items)
        torch.testing.assert_close(out, torch.cat(outs).flatten(), atol=2e-4, rtol=1e-4)
        return counts * self.size

    def _input(self, span):
        return self.inputs[span.tokens[: span.end].tolist()]

    def _on_host(self, span):
        """Checks the host pool, and returns its `[heads, layers, parts, rows, features]`."""
        group = self.group
        shape = group.num_heads, group.num_layers, len(group.parts), span.end, group.width
        out = torch.empty(shape, dtype=getattr(torch, group.dtype), device=self.device)
        self.pool.gather(span.pages[0], range(span.end), out)
        cached = dequantize_kv(out.cpu(), group.kv_codec) if group.codec_id else out.cpu()
        written = self._input(span)[:, -WIDTH:] * (1 if self.kind == "heads" else 2)
        error = (cached[-1, 1, -1] * self.scales[1, -1] - written).norm(dim=1) / written.norm(dim=1)
        assert error.max() < (0.3 if group.codec_id else 1e-6)
        return cached

    def _choose(self, q, keys, is_buffered):
        pages, config = -(-len(keys) // PAGE), self.config
        if pages <= config.top_k_items or not is_buffered:
            return list(range(pages))
        low, high = keys[: (pages - 1) * PAGE].view(-1, PAGE, WIDTH).aminmax(dim=1)
        scores = q @ (high + low).T / 2 + SUMMARY_SPREAD * q.abs() @ (high - low).T / 2
        importance = scores.log_softmax(1).amax(0)[1 : pages - config.num_recent_items]
        best = importance.topk(config.top_k_items - 1 - config.num_recent_items).indices + 1
        return [0, *sorted(best.tolist()), *range(pages - config.num_recent_items, pages)]

    def _swap(self, span, layer, head, items):
        models = self.models[span.req_index] = self.models[span.req_index] or {}
        preloaded = Lru(self.config.buffer_items, range(-(-span.start // self.size))), span.start
        model, seen = models.get((layer, head), preloaded)
        if seen != span.start and self.kind != "rows":  # the page that was open is stale
            renamed = ((-1 - seen) if item == seen // PAGE else item for item in model.items)
            model.items = OrderedDict.fromkeys(renamed)
        counts = model.step(items, span.start // self.size, not span.start % self.size)
        models[layer, head] = model, self.lengths[span.req_index]
        state, buffer = self.pool.state, (layer, span.req_index, head)
        held = [item for item in state.items[buffer].tolist() if item >= 0]
        assert held == [item for item in model.items if item >= 0]
        assert sorted(state.locations[buffer].tolist()) == list(range(self.config.buffer_items))
        return counts

    def _look_up(self, span, layer, head, items):
        """Returns a draft's hits and misses. `_swap` has checked that it left the buffer alone."""
        model, _ = self.models[span.req_index][layer, head]
        first_new = -(-self._first_drafts[span.req_index] // self.size)
        misses = sum(item < first_new and item not in model.items for item in items)
        return len(items) - misses, misses

import asyncio

import pytest

from baton.transfer.staging import (
    MAX_BUFFERS_PER_PEER,
    MAX_BUFFERS_PER_PULL,
    MAX_OFFERS,
    NUM_BUFFERS,
    PullBuffers,
    StagingRing,
)
from tests.support.simulation import simulated


async def take(pull, count=NUM_BUFFERS):
    """Gives the pull up to `count` more buffers, as far as it gets them at once, and returns it."""
    for _ in range(count):
        try:
            await asyncio.wait_for(pull.acquire(), 1)
        except TimeoutError:
            break
    return pull


async def one_each(ring, purpose, peers):
    return [await take(PullBuffers(ring, purpose, peer), 1) for peer in peers]


async def queue(*pulls):
    waits = [asyncio.ensure_future(pull.acquire()) for pull in pulls]
    await asyncio.sleep(0)
    return waits


@simulated
async def test_one_peer_cannot_take_every_buffer():
    ring = StagingRing(1 << 16)
    pulls = await one_each(ring, "read", "a" * NUM_BUFFERS)
    assert ring.num_in_use == MAX_BUFFERS_PER_PEER
    pulls += await one_each(ring, "read", "b" * NUM_BUFFERS)
    offsets = sorted(buffer.offset for pull in pulls for buffer in pull.held)
    assert offsets == list(range(0, 1 << 16, ring.buffer_bytes))
    for pull in pulls:
        pull.close()
    assert ring.num_in_use == 0


@simulated
async def test_an_abandoned_copy_quarantines_its_buffer_while_the_others_are_reused():
    ring, copy = StagingRing(1 << 16), asyncio.Future()
    abandoned, other = PullBuffers(ring, "read", "a"), PullBuffers(ring, "read", "a")
    stalled = await abandoned.acquire()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(stalled.track_copy(copy), 1)
    abandoned.close()
    ids = {stalled.id}
    for _ in range(3 * NUM_BUFFERS):
        buffer = await other.acquire()
        assert buffer.offset != stalled.offset
        ids.add(buffer.id)
        other.release(buffer)
    assert (ring.num_quarantined, ring.num_in_use, len(ids)) == (1, 1, 3 * NUM_BUFFERS + 1)
    copy.set_exception(ConnectionError())
    await asyncio.sleep(0)
    assert (ring.num_quarantined, ring.num_in_use) == (0, 0)


@simulated
async def test_offers_always_leave_buffers_for_reading():
    ring = StagingRing(1 << 16)
    await one_each(ring, "offer", "abcdefgh")
    assert ring.num_in_use == MAX_OFFERS
    assert all(pull.held for pull in await one_each(ring, "read", "ab"))


@pytest.mark.parametrize("purpose", ["read", "offer"])
@pytest.mark.parametrize("peers", ["aa", "ab"])
@simulated
async def test_a_long_pull_leaves_a_buffer_for_a_new_one(purpose, peers):
    ring = StagingRing(1 << 16)
    long, new = [await take(PullBuffers(ring, purpose, peer)) for peer in peers]
    assert len(long.held) == MAX_BUFFERS_PER_PULL
    assert new.held
    assert (await take(PullBuffers(ring, purpose, "c"), 1)).held


@simulated
async def test_a_free_buffer_goes_to_the_least_served_peer_and_then_to_the_oldest_pull():
    ring = StagingRing(1 << 16)
    holders = await one_each(ring, "offer", "aaaaab")
    waiting = [PullBuffers(ring, "offer", peer) for peer in "acc"]
    further, *waits = await queue(holders[-1], *waiting)
    served = []
    for holder in holders[:3]:
        holder.close()
        served.append([len(pull.held) for pull in waiting])
    assert served == [[0, 1, 0], [0, 1, 1], [1, 1, 1]]
    await asyncio.gather(*waits)
    assert not further.done()


@simulated
async def test_a_wait_that_is_canceled_as_its_turn_comes_loses_no_buffer():
    ring = StagingRing(1 << 16)
    holders = await one_each(ring, "offer", "abcdef")
    early, late = (PullBuffers(ring, "offer", "g") for _ in range(2))
    waits = await queue(early, late)
    waits[0].cancel()
    holders[0].close()
    waits[1].cancel()
    await asyncio.wait(waits)
    assert (len(early.held), len(late.held)) == (0, 1)
    for pull in (late, *holders):
        pull.close()
    assert ring.num_in_use == 0

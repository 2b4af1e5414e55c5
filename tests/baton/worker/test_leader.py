import asyncio

import pytest

from baton.engine.plan import Plan, StepResult
from baton.worker.ranks import leader
from baton.worker.ranks.messages import Reply


class Left(Exception):
    pass


class Answering:
    """A rank whose answer the test gives."""

    def __init__(self):
        self.answer = asyncio.Future()

    def run(self, _):
        return self.answer

    call = run


@pytest.mark.parametrize("theirs", [7, 8])
async def test_a_step_ends_only_when_all_ranks_have_drawn_the_same(monkeypatch, theirs):
    def leave(reason):
        raise Left(reason)

    monkeypatch.setattr(leader, "leave", leave)
    own, other = Answering(), Answering()
    step = leader.Lockstep(own, [other]).run(Plan((), ()))
    own.answer.set_result(StepResult([7], [None]))
    await asyncio.sleep(0.01)
    assert not step.done()
    other.answer.set_result(Reply(0, tokens=[theirs]))
    if theirs == 7:
        assert (await step).tokens == [7]
    else:
        with pytest.raises(Left, match="different tokens"):
            await step

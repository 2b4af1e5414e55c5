"""Runs a program on several threads, any of which may be late, asleep or preempted.

An operation's tasks are dealt into one queue per thread. A thread works through its own from the
front, then takes from the back of the others, and whoever finishes the last task deals the next
operation. So there is no barrier: nobody waits for a thread that holds no task.
"""

from baton.kernels.cpu.cores import BOARD_BYTES
from baton.kernels.cpu.native import atomics
from baton.kernels.cpu.native.bridge import Address, address_of, as_words, kernel, reader
from baton.kernels.cpu.native.dispatch import count_tasks, run_task
from baton.kernels.cpu.records import CONDITION, MEMBER_WORDS, MUTEX, OP_WORDS, Crew

# Words of `Crew.progress`. A thread may rely on OP and ACTIVE only while it holds a task.
OP = 0  # the current operation's address, or 0 once the program has ended
ACTIVE = 1  # threads that were dealt a queue
DISMISSED = 2
UNFINISHED = 8  # tasks

# Words of a member.
QUEUE = 0  # `end << 32 | next`
CALLED = 8  # 1 if there is news since it last looked, 0 if not, or ASLEEP
ASLEEP = -1

_SPINS = 2000  # some tens of microseconds: longer than a decode task, shorter than a time slice
_BOARD_INTERVAL = 16  # tasks between a follower's looks at the board
_as_crew = reader(Crew)


def lead(record: int, program: int) -> None:
    """Runs a program to its end, as thread 0."""
    crew = _as_crew(record)
    _deal(crew, as_words(program), 0)
    while atomics.load(crew.progress + OP):
        _await_call(crew, 0)
        _work(crew, 0)


def follow(record: int, thread: int) -> None:
    crew = _as_crew(record)
    while not atomics.load(crew.progress + DISMISSED):
        _await_call(crew, thread)
        _work(crew, thread)


def dismiss(record: int) -> None:
    crew = _as_crew(record)
    atomics.swap(crew.progress + DISMISSED, 1)
    for thread in range(1, crew.threads):
        _call(crew, thread)


@kernel
def _share(crew: Crew) -> int:
    """How many threads may run, given the busy workers on the board."""
    busy = 0
    if address_of(crew.board):
        for word in range(BOARD_BYTES // 8):
            busy += crew.board[word]
        busy = (busy * 0x0101010101010101 >> 56) & 0xFF  # adds up the eight bytes
    return max(1, min(crew.threads, crew.cores // max(1, busy)))


@kernel
def _deal(crew: Crew, op: Address, thread: int) -> None:
    """Starts `op`, or the first after it that is worth sharing."""
    tasks = 0
    while op[0]:
        tasks = count_tasks(op)
        if tasks > 1:
            break
        if tasks:
            run_task(op, 0, thread, 1)
        op = op + OP_WORDS
    if not op[0]:
        atomics.swap(crew.progress + OP, 0)
        _call(crew, 0)
        return
    active = min(_share(crew), tasks)
    crew.progress[ACTIVE], crew.progress[UNFINISHED] = active, tasks
    atomics.swap(crew.progress + OP, address_of(op))
    for member in range(active):
        queue = tasks * (member + 1) // active << 32 | tasks * member // active
        atomics.swap(crew.members + (member * MEMBER_WORDS + QUEUE), queue)
    for member in range(active):
        _call(crew, member)


@kernel
def _claim(queue: Address, own: bool) -> int:
    """A task, or -1 if the queue is empty."""
    while True:
        word = atomics.load(queue)
        end, first = word >> 32, word & 0xFFFFFFFF
        if first >= end:
            return -1
        if atomics.replace(queue, word, word + 1 if own else word - (1 << 32)):
            return int(first if own else end - 1)


@kernel
def _work(crew: Crew, thread: int) -> None:
    """Runs tasks until none is left to claim. Only followers leave early, for another worker."""
    finished, offset = 0, 0
    while offset < crew.threads:
        member = (thread + offset) % crew.threads
        task = _claim(crew.members + (member * MEMBER_WORDS + QUEUE), offset == 0)
        if task < 0:
            offset += 1
            continue
        run_task(as_words(crew.progress[OP]), task, thread, crew.progress[ACTIVE])
        finished += 1
        if thread and finished % _BOARD_INTERVAL == 0 and thread >= _share(crew):
            break
    if finished and atomics.add(crew.progress + UNFINISHED, -finished) == 0:
        _deal(crew, as_words(crew.progress[OP]) + OP_WORDS, thread)


@kernel
def _call(crew: Crew, thread: int) -> None:
    member = crew.members + thread * MEMBER_WORDS
    if atomics.swap(member + CALLED, 1) == ASLEEP:
        atomics.lock(member + MUTEX)  # so it either has yet to look at CALLED, or is waiting
        atomics.unlock(member + MUTEX)
        atomics.signal(member + CONDITION)


@kernel
def _await_call(crew: Crew, thread: int) -> None:
    """Spins briefly, then sleeps: that frees this core for a teammate who was preempted."""
    member = crew.members + thread * MEMBER_WORDS
    for _ in range(_SPINS):
        if atomics.load(member + CALLED) or not atomics.load(crew.progress + OP):
            break
        atomics.pause()
    if atomics.replace(member + CALLED, 0, ASLEEP):
        atomics.lock(member + MUTEX)
        while atomics.load(member + CALLED) == ASLEEP:
            atomics.wait(member + CONDITION, member + MUTEX)
        atomics.unlock(member + MUTEX)
    atomics.swap(member + CALLED, 0)

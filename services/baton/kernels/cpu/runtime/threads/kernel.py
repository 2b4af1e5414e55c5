"""The work-stealing loop that runs a program on several threads.

An operation's tasks are divided into one queue for each thread. A thread takes tasks from the front
of its own queue, and then steals from the back of the others. The thread that finishes the last
task starts the next operation. There is no barrier, so a thread that is late, asleep or preempted
delays the program only while it holds a task.
"""

from llvmlite import ir

from baton.kernels.cpu.abi import OP_WORDS
from baton.kernels.cpu.compiler import atomics, jit
from baton.kernels.cpu.compiler.jit import Address, as_int64s, emits_ir, jitted
from baton.kernels.cpu.compiler.vector import I64, CodeGen, Pointer, Value
from baton.kernels.cpu.runtime.threads.args import (
    CONDITION,
    MAILBOX_WORDS,
    MAX_BUSY_FLAGS,
    MUTEX,
    ThreadPoolArgs,
)

# The words of `ThreadPoolArgs.progress`. A thread may rely on the first two only while it holds
# a task, because the next operation can start at any other time.
CURRENT_OP = 0  # the running operation's address, or 0 once the program has ended
NUM_ACTIVE = 1  # the number of threads that were given a queue
STOPPING = 2  # 1 once the helper threads are to exit
NUM_UNFINISHED = 8  # tasks of the running operation; it has a cache line of its own

# The words of a mailbox.
QUEUE = 0  # the range of unclaimed tasks, as `end << 32 | first`
NOTIFIED = 8  # 1 if the thread has been notified since it last checked, 0 if not, or ASLEEP
ASLEEP = -1

_SPINS = 2000  # some tens of microseconds: longer than a decode task, shorter than a time slice
_BUSY_CHECK_INTERVAL = 16  # a helper thread reads the workers' busy flags after this many tasks
_as_pool = jit.struct_cast(ThreadPoolArgs)


def run_stage(pool_address: int, stage: int) -> None:
    """Runs one stage of a program. The calling thread takes part as thread 0."""
    pool = _as_pool(pool_address)
    _start_op(pool, as_int64s(stage), 0)
    while atomics.load(pool.progress + CURRENT_OP):
        _wait_until_notified(pool, 0)
        _run_tasks(pool, 0)


def run_helper(pool_address: int, thread: int) -> None:
    """The main loop of every thread but thread 0. It returns after `stop_helpers`."""
    pool = _as_pool(pool_address)
    while not atomics.load(pool.progress + STOPPING):
        _wait_until_notified(pool, thread)
        _run_tasks(pool, thread)


def stop_helpers(pool_address: int) -> None:
    """Makes every `run_helper` of the pool return."""
    pool = _as_pool(pool_address)
    atomics.exchange(pool.progress + STOPPING, 1)
    for thread in range(1, pool.num_threads):
        _notify(pool, thread)


@emits_ir
def _call_op(code: CodeGen, op: Pointer, task: Value, thread: Value, num_threads: Value) -> Value:
    """Calls the `jit.entry_point` whose address is the operation's first word."""
    signature = ir.FunctionType(I64, [op.ir.type, I64, I64, I64])
    function = op.read(I64).cast("inttoptr", signature.as_pointer())
    arguments = [each.ir for each in (op + 1, task, thread, num_threads)]
    return Value(code, code.builder.call(function.ir, arguments))


@jitted
def _thread_limit(pool: ThreadPoolArgs) -> int:
    """Returns how many threads may run: this worker's equal share among the busy workers."""
    num_busy = 0
    if jit.not_null(pool.busy_flags):
        for word in range(MAX_BUSY_FLAGS // 8):
            num_busy += pool.busy_flags[word]
        num_busy = (num_busy * 0x0101010101010101 >> 56) & 0xFF  # adds up the eight bytes
    return max(1, min(pool.num_threads, pool.num_cores // max(1, num_busy)))


@jitted
def _start_op(pool: ThreadPoolArgs, op: Address, thread: int) -> None:
    """Runs single-task operations inline from `op`, and queues the first with several tasks.

    At the program's end, thread 0 is notified.
    """
    num_tasks = 0
    while op[0]:
        num_tasks = _call_op(op, -1, 0, 0)  # Task -1 runs nothing, and returns the task count.
        if num_tasks > 1:
            break
        if num_tasks:
            _call_op(op, 0, thread, 1)
        op = op + OP_WORDS
    if not op[0]:
        atomics.exchange(pool.progress + CURRENT_OP, 0)
        _notify(pool, 0)
        return
    num_active = min(_thread_limit(pool), num_tasks)
    pool.progress[NUM_ACTIVE], pool.progress[NUM_UNFINISHED] = num_active, num_tasks
    atomics.exchange(pool.progress + CURRENT_OP, jit.address_of(op))
    for owner in range(num_active):
        queue = num_tasks * (owner + 1) // num_active << 32 | num_tasks * owner // num_active
        atomics.exchange(pool.mailboxes + (owner * MAILBOX_WORDS + QUEUE), queue)
    for owner in range(num_active):
        _notify(pool, owner)


@jitted
def _claim_task(queue: Address, is_own: bool) -> int:
    """Takes the first task of the thread's own queue or the last of another. -1 means empty."""
    while True:
        word = atomics.load(queue)
        end, first = word >> 32, word & 0xFFFFFFFF
        if first >= end:
            return -1
        if atomics.compare_exchange(queue, word, word + 1 if is_own else word - (1 << 32)):
            return int(first if is_own else end - 1)


@jitted
def _run_tasks(pool: ThreadPoolArgs, thread: int) -> None:
    """Runs tasks until none is left. A helper stops early if another worker needs its core."""
    num_finished, offset = 0, 0
    while offset < pool.num_threads:
        owner = (thread + offset) % pool.num_threads
        task = _claim_task(pool.mailboxes + (owner * MAILBOX_WORDS + QUEUE), offset == 0)
        if task < 0:
            offset += 1
            continue
        _call_op(as_int64s(pool.progress[CURRENT_OP]), task, thread, pool.progress[NUM_ACTIVE])
        num_finished += 1
        if thread and num_finished % _BUSY_CHECK_INTERVAL == 0 and thread >= _thread_limit(pool):
            break
    if num_finished and atomics.add(pool.progress + NUM_UNFINISHED, -num_finished) == 0:
        _start_op(pool, as_int64s(pool.progress[CURRENT_OP]) + OP_WORDS, thread)


@jitted
def _notify(pool: ThreadPoolArgs, thread: int) -> None:
    mailbox = pool.mailboxes + thread * MAILBOX_WORDS
    if atomics.exchange(mailbox + NOTIFIED, 1) == ASLEEP:
        # Once we have held the mutex, the thread either has yet to check NOTIFIED or is already
        # waiting on the condition, so the signal cannot be lost.
        atomics.lock(mailbox + MUTEX)
        atomics.unlock(mailbox + MUTEX)
        atomics.signal(mailbox + CONDITION)


@jitted
def _wait_until_notified(pool: ThreadPoolArgs, thread: int) -> None:
    """Spins briefly and then sleeps, which frees this core for a thread that was preempted."""
    mailbox = pool.mailboxes + thread * MAILBOX_WORDS
    for _ in range(_SPINS):
        if atomics.load(mailbox + NOTIFIED) or not atomics.load(pool.progress + CURRENT_OP):
            break
        atomics.pause()
    if atomics.compare_exchange(mailbox + NOTIFIED, 0, ASLEEP):
        atomics.lock(mailbox + MUTEX)
        while atomics.load(mailbox + NOTIFIED) == ASLEEP:
            atomics.wait(mailbox + CONDITION, mailbox + MUTEX)
        atomics.unlock(mailbox + MUTEX)
    atomics.exchange(mailbox + NOTIFIED, 0)


ENTRY_POINTS = (run_stage, run_helper, stop_helpers)

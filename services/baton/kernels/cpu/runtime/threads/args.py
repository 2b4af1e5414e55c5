"""The memory that the threads of a pool share."""

from baton.kernels.cpu.abi import I64Ptr, Struct

# Each thread has a mailbox of this many words, with its task queue and its means of sleeping.
MAILBOX_WORDS = 32
# The words of a mailbox at which its pthread objects start. Each has room for 64 bytes.
MUTEX, CONDITION = 16, 24
MAX_BUSY_FLAGS = 4096  # one for each rank of a machine's workers


class ThreadPoolArgs(Struct):
    """The shared state of a thread pool."""

    num_threads: int
    num_cores: int  # the cores that the machine's busy workers divide among them
    busy_flags: I64Ptr  # those of a `BusyWorkers`, or null
    mailboxes: I64Ptr  # [num_threads, MAILBOX_WORDS]
    progress: I64Ptr  # [MAILBOX_WORDS]: the state of the running program

"""The status block, which every kernel gets, and what a running program does through it.

It is int64 words at the start of a call's workspace.
"""

from gradloom.codegen import Builder, Expr, Index, Pointer, Variable
from gradloom.ir.types import uint8

# A failure: its number, the value at fault, and the kernel that reported it. Kernels' numbers are positive.
FAILURE, FAILED_VALUE, FAILED_KERNEL = range(3)
PYTHON_RAISED, TAPE_FULL = -1, -2
# What is fixed for a call: the addresses of the executable's header, the pool, Python's thread state, the
# tapes' records and two functions of the runtime, and the bytes that a tape may take.
HEADER, POOL, THREAD_STATE, TAPE_RECORDS, GROW_TAPE, CHECK_SIGNALS, TAPE_LIMIT = range(3, 10)
# The work since the clock was last read, and its time at the last check for signals. Only the calling thread
# writes them, so they have a pair of cache lines to themselves.
WORK, CHECKED_AT = 16, 17
STATUS_BYTES = 256

# Taking the GIL can mean a wait, so signals are checked ten times a second. Even the clock is read sparingly.
_WORK_BETWEEN_CLOCKS = 2**20


def has_failed(status: Pointer) -> Expr:
    return (status + FAILURE).atomic_load().differs(0)


def is_caller(status: Pointer, scratch: Pointer) -> Expr:
    """Whether the thread that has this scratch memory is the one that Python called on."""
    return scratch.equals(status + STATUS_BYTES // 8)


def count_work(builder: Builder, status: Pointer, scratch: Pointer, work: Variable, more: Index) -> Expr:
    """`Op.POLL`. It gives whether a signal's handler has raised."""
    work.value += more
    raised = builder.variable(builder.constant(False, uint8))
    with builder.when((work.value >= _WORK_BETWEEN_CLOCKS).unlikely()):
        work.value = builder.constant(0)
        with builder.when(is_caller(status, scratch)):
            builder.call("void", (status + CHECK_SIGNALS).follow(), status)
        raised.value = has_failed(status).astype(uint8)
    return raised.value.differs(0)


def reserve(
    builder: Builder, status: Pointer, record: Pointer, used: Expr, nbytes: Index
) -> tuple[Expr, Expr]:
    """`Op.RESERVE`. It gives the item's address, and whether there is no room for it."""
    full = builder.variable(builder.constant(False, uint8))
    with builder.when((used + nbytes > (record + 1).load()).unlikely()):
        builder.call("void", (status + GROW_TAPE).follow(), status, record, used, builder.index(nbytes))
        full.value = has_failed(status).astype(uint8)
    return record.load() + used, full.value.differs(0)

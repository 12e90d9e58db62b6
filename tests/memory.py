"""How much memory a call needs."""

import tracemalloc


def copies_made(call, X):
    """The peak that `call` allocates, in multiples of the size of `X`. Writing to `X` raises an error."""
    X.flags.writeable = False
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1] / X.nbytes
    finally:
        tracemalloc.stop()

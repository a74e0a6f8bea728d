"""What the `halfbyte` script calls. It lies outside the package, so as to run before its imports."""

import gc
import os
import signal
import sys


def main() -> int:
    # Within an import, Ctrl-C would print a traceback, or become an extension's ImportError. There is nothing
    # to clean up yet, so it ends the process at once.
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Transformers imports PyTorch wherever it finds it, which takes seconds. Only `bench` needs it.
    if sys.argv[1:2] != ["bench"]:
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # Its advice is about its own Python interface.
    from halfbyte import _cli

    signal.signal(signal.SIGINT, handler)
    status = _cli.main()
    gc.freeze()  # Spares the search for garbage among Transformers' modules when Python exits.
    return status

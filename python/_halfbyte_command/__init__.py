"""What the `halfbyte` script calls. It lies outside the package, so as to run before its imports."""

import signal


def main() -> int:
    # Within an import, Ctrl-C would print a traceback, or become an extension's ImportError. There is nothing
    # to clean up yet, so it ends the process at once.
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from halfbyte import cli

    signal.signal(signal.SIGINT, handler)
    return cli.main()

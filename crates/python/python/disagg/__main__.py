"""The `disagg` command, also as `python -m disagg`."""

import signal
import sys

from ._native import _run_command


def main() -> int:
    # Python's own handler would hold Ctrl-C back until the command had ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    arguments = sys.argv[1:]
    # A benchmark's ranks start as this process did, so that they find the same package.
    options_and_script = sys.orig_argv[1 : len(sys.orig_argv) - len(arguments)]
    return _run_command([sys.executable, *options_and_script], arguments)


if __name__ == "__main__":
    sys.exit(main())

"""The entry point of the command ``altmin``, and of ``python -m altmin``."""

import signal


def main() -> None:
    """Run the command line. Ctrl-C during its imports also exits with 130 and no traceback."""
    try:
        from altmin.cli import app

        app(prog_name="altmin")
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None


if __name__ == "__main__":
    main()

"""What Ctrl-C and SIGTERM do to a solve, an estimator, a command or a write.

The outermost `InterruptScope` decides. A solver function opens one that returns the best iterate.
Estimators, streams, experiments and commands open one that raises, with `raise_on_interrupt`.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

TERMINATION_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)
]


@dataclass
class InterruptScope:
    """The interrupt state that all runs of one solve share: pilot fits, main fit and refits."""

    returns_iterate: bool
    """Whether the first interrupt ends the runs early, instead of raising."""
    is_interrupted: bool = False
    has_iterate: bool = False
    """Whether a run has ended, so that raising would discard its estimate."""
    truncated_run_count: int = 0

    def absorb_interrupt(self) -> bool:
        """Record an interrupt, and return whether the solve continues to its result."""
        is_first = not self.is_interrupted
        self.is_interrupted = True
        return self.returns_iterate and is_first

    def handle_signal(self, *_: object) -> None:
        """Defer SIGINT to the end of the step if there is an iterate to lose, and else raise."""
        if self.returns_iterate and not self.has_iterate:
            raise KeyboardInterrupt  # The driver absorbs it if its run has yielded a state.
        if not self.absorb_interrupt():
            raise KeyboardInterrupt


_active_scope: ContextVar[InterruptScope | None] = ContextVar("interrupt_scope", default=None)
_received_termination_signals: list[int] = []


def get_interrupt_scope() -> InterruptScope | None:
    """Return the innermost scope of the calling thread, if one is open."""
    return _active_scope.get()


@contextmanager
def open_interrupt_scope(*, returns_iterate: bool) -> Iterator[InterruptScope]:
    """Make a new scope the active one, and route SIGINT to it unless the program handles that."""
    scope = InterruptScope(returns_iterate)
    token = _active_scope.set(scope)
    try:
        with _replace_handler(signal.SIGINT, signal.default_int_handler, _handle_sigint):
            yield scope
    finally:
        _active_scope.reset(token)


@contextmanager
def raise_on_interrupt() -> Iterator[None]:
    """Raise `KeyboardInterrupt` from the block, or decorated function, if it is interrupted.

    That holds inside solver functions, and inside libraries that discard the exception or convert
    it, as DuckDB does to `RuntimeError`.
    """
    with open_interrupt_scope(returns_iterate=False) as scope:
        try:
            yield
        except Exception:
            if not scope.is_interrupted:
                raise
    if scope.is_interrupted:
        raise KeyboardInterrupt


def raise_pending_signal() -> None:
    """Raise the exception of a signal again, in case a library has discarded it."""
    if _received_termination_signals:
        raise SystemExit(128 + _received_termination_signals[0])
    scope = get_interrupt_scope()
    if scope and scope.is_interrupted and not scope.returns_iterate:
        raise KeyboardInterrupt


@contextmanager
def unwind_on_termination(*, redeliver: bool) -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into `SystemExit`, so that the block's clean-up code runs.

    With `redeliver`, the signal then kills the process as it would have. A signal that the program
    handles or ignores is left alone.
    """
    is_installed = False
    try:
        with ExitStack() as stack:
            for number in TERMINATION_SIGNALS:
                replacement = _replace_handler(number, signal.SIG_DFL, _handle_termination)
                is_installed |= stack.enter_context(replacement)
            yield
    finally:
        if is_installed and _received_termination_signals:
            number = _received_termination_signals.pop()
            if redeliver:
                signal.raise_signal(number)
            raise SystemExit(128 + number)


def _handle_sigint(*_: object) -> None:
    (get_interrupt_scope() or InterruptScope(returns_iterate=False)).handle_signal()


def _handle_termination(number: int, _frame: object) -> None:
    _received_termination_signals[:] = [number]
    raise_pending_signal()


@contextmanager
def _replace_handler(number: int, default: Any, handler: Callable[..., None]) -> Iterator[bool]:
    """Install `handler` if the current one is `default`, and yield whether it was installed."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(number) != default:
        yield False
        return
    try:
        signal.signal(number, handler)
        yield True
    finally:
        signal.signal(number, default)

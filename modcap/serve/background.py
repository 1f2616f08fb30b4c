"""Long work that gives way to uploads."""

import logging
import threading
from collections.abc import Callable, Iterator

from modcap.errors import ModcapError
from modcap.utils.console import log


class Background:
    """A thread that runs ``steps()`` after each call of ``start``, a step at a time, whenever ``idle`` is set.

    Attributes:
        error: Why the last run ended early, if it did.
    """

    def __init__(self, steps: Callable[[], Iterator[None]], idle: threading.Event) -> None:
        self._steps, self._idle = steps, idle
        self._wanted, self._closed = threading.Event(), False
        self.error: str | None = None
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def start(self) -> None:
        """Run the steps. If they are running, they run once more when they end."""
        self.error = None
        self._wanted.set()

    def close(self) -> None:
        """Finish the step in hand, and stop."""
        self._closed = True
        self._wanted.set()
        self._thread.join()

    def _work(self) -> None:
        while not self._closed:
            self._wanted.wait()
            self._wanted.clear()
            if not self._closed:
                self._run()

    def _run(self) -> None:
        self.error = None
        try:
            for _ in self._steps():
                self._idle.wait()
                if self._closed:
                    return
        except ModcapError as error:
            self.error = str(error)
            log(f"error: {error}")
        except Exception as error:
            self.error = f"{type(error).__name__}. The server's window says more."
            logging.getLogger(__name__).exception("Background work failed")

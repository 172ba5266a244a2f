"""A hardware-in-the-loop test harness for Arm Ethos-U NPUs.

PYTEST_DONT_REWRITE: `harness run` imports this before pytest starts.
"""

from __future__ import annotations

TYPE_CHECKING = False  # Importing `typing` would slow every start-up.
if TYPE_CHECKING:
    from harness.runtime.interpreter import Interpreter

__all__ = ["Interpreter", "__version__"]
__version__ = "0.1.0"


def __getattr__(name: str) -> type[Interpreter]:
    if name != "Interpreter":
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    from harness.runtime.interpreter import Interpreter

    return Interpreter

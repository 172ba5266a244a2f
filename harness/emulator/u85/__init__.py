"""The Ethos-U85's command stream, decoded into the operations that all the NPUs share."""

from harness.emulator.u85.decoder import decode

__all__ = ["decode"]

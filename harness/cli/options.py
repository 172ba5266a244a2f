"""The shared options, for click."""

import functools
from collections.abc import Callable
from typing import Any

import click

from harness.config.options import OPTIONS, options_from

Callback = Callable[..., Any]


def shared_options(*names: str, **helps: str) -> Callable[[Callback], Callback]:
    """Give a command these options, gathered into its `options` argument.

    One that is given as a keyword gets that help in place of its own.
    """
    names = (*names, *helps)

    def decorate(callback: Callback) -> Callback:
        @functools.wraps(callback)
        def gather(*args: Any, **values: Any) -> Any:
            options = options_from({name: values.pop(name) for name in names})
            return callback(*args, options=options, **values)

        command: Callback = gather
        for option in reversed([option for option in OPTIONS if option.name in names]):
            command = click.option(
                option.flag,
                help=helps.get(option.name, option.help),
                metavar=option.metavar or None,
                type=option.parse,
                multiple=option.repeats,
                is_flag=option.parse is None,
            )(command)
        return command

    return decorate

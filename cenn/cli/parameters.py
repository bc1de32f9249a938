"""Help text and value conversion for the arguments and options of every command.

Typer prints Python's type names in help (`{maps}... <list[Path]>`) and converts values with
Pydantic, whose errors omit the value and whose import delays every command. The subclasses here
replace both. They override methods that Typer does not document.
"""

import math
import os
from dataclasses import dataclass
from pathlib import Path

from typer._click import Command, Context
from typer.core import TyperArgument, TyperGroup, TyperOption

from cenn.errors import UsageError

_METAVARS = {int: "N", float: "NUMBER", str: "TEXT", Path: "PATH"}


def use_plain_parameters(command: Command, context: Context) -> None:
    """Make the parameters of `command` and of its subcommands use this module's classes."""
    for parameter in command.get_params(context):  # This includes --help.
        # Typer takes a class for a command, but none for its parameters.
        parameter.__class__ = _Option if isinstance(parameter, TyperOption) else _Argument
    if isinstance(command, TyperGroup):
        for subcommand in command.commands.values():
            use_plain_parameters(subcommand, context)


class _Argument(TyperArgument):
    @property
    def display_name_raw(self) -> str:
        return self.metavar or self.name.upper()

    def _rich_display_name(self) -> str:
        return self.display_name_raw + ("" if self.nargs == 1 else "...")

    def _usage_display_name(self) -> str:
        return self._rich_display_name() if self.required else f"[{self._rich_display_name()}]"

    def display_type_rich(self, ctx: Context) -> None:
        return None

    def get_runtime_param(self) -> _Converter:  # type: ignore[override]
        return _Converter(self.display_name_raw)


class _Option(TyperOption):
    def display_type_rich(self, ctx: Context) -> str:
        descriptor = self.type_descriptor
        return self.metavar or "|".join(descriptor.choices or [_METAVARS[descriptor.item_type]])

    def _get_constraint_help(self) -> list[str]:
        return [bounds] if (bounds := _format_bounds(self)) else []

    def get_runtime_param(self) -> _Converter:  # type: ignore[override]
        return _Converter(max(self.opts, key=len))


@dataclass(frozen=True)
class _Converter:
    """Converts the command-line text of the parameter `name` to its annotated type."""

    name: str

    def coerce(self, value: object, param: _Argument | _Option, ctx: Context) -> object:
        """Convert `value`, or each of its elements. Defaults and flags are returned unchanged."""
        if isinstance(value, str):
            return self._parse_text(value, param)
        if isinstance(value, list | tuple):
            elements = [self.coerce(element, param, ctx) for element in value]
            return elements if param.type_descriptor.is_variadic else tuple(elements)
        return value

    def _parse_text(self, text: str, parameter: _Argument | _Option) -> object:
        descriptor = parameter.type_descriptor
        if choices := descriptor.choices:
            if (choice := text if descriptor.case_sensitive else text.lower()) in choices:
                return choice
            raise self._make_error(f"one of {', '.join(choices)}", text)
        [value_type] = set(descriptor.tuple_types) or {descriptor.item_type}
        if value_type in (int, float):
            return self._parse_number(text, value_type, parameter)
        if value_type is Path and not os.access(text, os.R_OK) and Path(text).exists():
            raise self._make_error("a readable path", text)
        return value_type(text)

    def _parse_number(
        self, text: str, number_type: type[float], parameter: _Argument | _Option
    ) -> float:
        expected = "an integer" if number_type is int else "a number"
        if bounds := _format_bounds(parameter):
            expected += f" ({bounds})"
        try:
            number = number_type(text)
        except ValueError:
            raise self._make_error(expected, text) from None
        minimum = -math.inf if parameter.min is None else parameter.min
        maximum = math.inf if parameter.max is None else parameter.max
        if bounds and not minimum <= number <= maximum:
            raise self._make_error(expected, text)
        return number

    def _make_error(self, expected: str, text: str) -> UsageError:
        return UsageError(f"{self.name} must be {expected}, but got {text!r}.")


def _format_bounds(parameter: _Argument | _Option) -> str | None:
    """Describe the `min` and `max` of `parameter`, or return None if it has neither."""
    match parameter.min, parameter.max:
        case None, None:
            return None
        case minimum, None:
            return f"at least {minimum}"
        case None, maximum:
            return f"at most {maximum}"
    return f"from {parameter.min} to {parameter.max}"

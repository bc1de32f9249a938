"""The `cenn` command. Each subcommand is the `app` of a lazily imported module in this package."""

import atexit
import gc
import sys
from difflib import get_close_matches
from importlib import import_module

import typer
from typer._click import Command, Context, HelpFormatter
from typer.core import TyperGroup

from cenn.cli.console import configure_streams, print_error, report_compilation
from cenn.cli.options import join_range_values
from cenn.cli.parameters import use_plain_parameters
from cenn.errors import CennError, UsageError
from cenn.files.signals import exit_on_sigterm

COMMANDS = {
    "edges": "Detect edges in images, videos and directories.",
    "segment": "Divide images into regions along their edges.",
    "evaluate": "Score edge maps or regions with the BSDS500 benchmark.",
    "run": "Apply a template, a chain of templates or an image model to images.",
    "templates": "List the library's templates, or show one.",
    "learn": "Learn a template from images and their targets.",
    "train": "Train an edge detector or an image model.",
    "classify": "Train and use an image classifier.",
    "forecast": "Forecast a column of a table.",
    "export": "Export an edge model, an image model or a deep model to ONNX.",
    "hex": "Write fixed-point weights, inputs and states for a Verilog test bench.",
    "fetch": "Download a data set.",
}


class _LazyGroup(TyperGroup):
    def parse_args(self, ctx: Context, args: list[str]) -> list[str]:
        use_plain_parameters(self, ctx)
        return super().parse_args(ctx, join_range_values(args))

    def list_commands(self, ctx: Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Context, cmd_name: str) -> Command | None:
        if cmd_name not in COMMANDS:
            for match in get_close_matches(cmd_name, COMMANDS, n=1):
                ctx.fail(f"No such command {cmd_name!r}. Did you mean {match!r}?")
            return None
        module_app = import_module(f"cenn.cli.{cmd_name}").app
        module_app._add_completion, module_app.rich_markup_mode = False, None
        command = typer.main.get_command(module_app)
        command.name = cmd_name
        use_plain_parameters(command, ctx)
        return command

    def format_commands(self, ctx: Context, formatter: HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


app = typer.Typer(
    cls=_LazyGroup,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def _run_root_command() -> None:
    """Simulate cellular neural networks, learn their templates, and detect edges with them."""


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments`, and exit with 0 (success), 1 (failure) or 2 (usage error)."""
    # Importing Numba creates many long-lived objects, which the garbage collector is slow to scan.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    with configure_streams(), exit_on_sigterm(), report_compilation():
        try:
            app(arguments, prog_name="cenn")
        except (CennError, OSError, MemoryError) as error:
            print_error(error)
            sys.exit(2 if isinstance(error, UsageError) else 1)

"""`cenn fetch`: download a data set."""

from pathlib import Path
from typing import Annotated

import typer

from cenn.cli.console import print_message, show_progress

app = typer.Typer()


@app.command()
def fetch_dataset(
    name: Annotated[str, typer.Argument(help="The data set: bsds500 or cifar10.")],
    output: Annotated[
        Path, typer.Option("-o", "--output", help="The directory to extract it into.")
    ] = Path(),
    url: Annotated[str | None, typer.Option(help="A mirror of the official archive.")] = None,
) -> None:
    """Download, verify and extract a data set, and print its directory."""
    from cenn.files import downloads

    archive = downloads.get_archive(name)
    with show_progress(f"{name}, kB", archive.size // 1000) as advance:
        directory = downloads.fetch_archive(
            archive, output, url, lambda byte_count: advance(byte_count / 1000)
        )
    print_message(f"By {archive.credit}.")
    print(directory)

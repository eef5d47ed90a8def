"""Output that shows users' text as it is."""

from rich.console import Console


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # Rich would exit, and take a sweep with it.
        self.quiet = True


def console(stderr: bool = False, quiet: bool = False) -> Console:
    """With no markup, so that a label such as `[red]` stays text."""
    return _Console(
        stderr=stderr, quiet=quiet, markup=False, emoji=False, highlight=False, force_jupyter=False
    )

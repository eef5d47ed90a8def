"""Rows that one block has whole, in as few steps as cover them."""

from schedulers.codegen.addressing.tiles import Addressing


class WholeRows(Addressing):
    def _within(self, step: str, end: str) -> str:
        # Only a row's last step needs its mask, and the others' would cost time.
        return f"({super()._within(step, end)} | ({step} < {self.geometry.steps - 1}))"

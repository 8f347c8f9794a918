"""What an array library provides to join refcheck."""

from typing import Any, Protocol

from refcheck.arrays.view import View


class Library(Protocol):
    name: str

    def owns(self, value: object) -> bool:
        """Whether this is one of the library's arrays. It must not import the library."""

    def view(self, array: Any, name: str) -> View:
        """The array's memory. Raises UsageError if that alone does not give its values."""

    def wrap(self, view: View, within: View | None = None) -> Any:
        """The library's array over `view`, with no copy. `within` is the memory around it."""

    def for_reference(self, view: View, widen: bool) -> Any:
        """A private copy for a reference: a NumPy array, or else a tensor."""

    def hand_over(self, array: Any, device: int | None) -> Any:
        """Such a copy, as the reference gets it."""

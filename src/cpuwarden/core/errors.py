"""The two failures that end a command with a message instead of a traceback."""


class WardenError(Exception):
    """Something that the operator can put right, and how."""

    def __init__(self, problem: str, *, remedy: str = "") -> None:
        super().__init__(problem)
        self.problem = problem
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.problem}; {self.remedy}" if self.remedy else self.problem


class InputError(WardenError):
    """A file, flag or value that cannot be used."""

    def __init__(self, problem: str, *, remedy: str = "", source: str = "", place: str = "") -> None:
        super().__init__(problem, remedy=remedy)
        self.source = source
        self.place = place

    def located(self, source: str = "", place: str = "") -> "InputError":
        """Add what a caller knows about the origin; the inner, more exact location wins."""
        return InputError(
            self.problem, remedy=self.remedy, source=self.source or source, place=self.place or place
        )

    def __str__(self) -> str:
        return ": ".join(part for part in (self.source, self.place, super().__str__()) if part)

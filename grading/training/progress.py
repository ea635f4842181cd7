"""Progress reporting for training and evaluation."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from grading.errors import FailedError, RefusedError
from grading.evaluation.samples import ReportTable


class Progress:
    """A reporter that discards everything. The command line uses a subclass that prints."""

    def track[Item](self, items: Sequence[Item], description: str) -> Iterable[Item]:
        return items

    def show_table(self, table: ReportTable) -> None: ...

    def warn(self, message: str) -> None: ...

    @contextmanager
    def skip_if_refused(self, slide: str) -> Iterator[None]:
        """Turn a refusal of `slide` into a warning. Re-raise a failure: read errors must not change a model."""
        try:
            yield
        except RefusedError as error:
            self.warn(f"{slide} is left out: {error}")
        except FailedError as error:
            raise FailedError(f"{slide}: {error}") from error

"""Stores whose rows come from other processes, so that a batch's are best fetched ahead."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from gpusample.features.stores import Store

Place = tuple[int, int]  # an epoch and a batch; both are -1 outside an epoch


class Route(Protocol):
    """What carries the rows of one or more stores."""

    def start(self, fetches: Sequence[Any]) -> None:
        """Sets all of a batch's fetches on their way. It does not wait for their rows."""


class Ticket(Protocol):
    """A read that has been agreed on, and is made ahead. Dropping it at any time does no harm."""

    @property
    def route(self) -> Route: ...


class FetchedStore(Store):
    """A store that all ranks read together."""

    deferrable = False

    @abstractmethod
    def take(
        self, index: Tensor, place: Place, ticket: Any = None, coming: Tensor | None = None
    ) -> tuple[Tensor, Ticket | None]:
        """The rows of `index`, and a ticket for `coming` if any rank has asked for one.

        `ticket` is the one that was given for `index`. `coming` is the next batch's index, which
        no stream is still writing. The new ticket has to be started before the next batch's `take`.
        """

    def read(self, index: Tensor) -> Tensor:
        return self.take(index, (-1, -1))[0]


def start(tickets: Sequence[Ticket]) -> None:
    for route in dict.fromkeys(ticket.route for ticket in tickets):
        route.start([ticket for ticket in tickets if ticket.route is route])

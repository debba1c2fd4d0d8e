"""The store that reads a split attribute: from its cache, and the rest from the rows' owners."""

from torch import Tensor

from gpusample.distributed.fetch import EarlyFetch, Fetch, Share
from gpusample.features.fetched import FetchedStore, Place


class SplitStore(FetchedStore):
    """A split attribute on one rank. Its cache keeps rows as they arrive, so needs no set-up.

    Ranks meet for every batch, also if its rows have come ahead. There they learn whether any still
    needs this batch's rows, and whether any wants the next one's; all then serve, whatever they
    need themselves. So an exchange under way never waits for what a rank's program does next, and
    a rank can drop what it has fetched without telling the others.

    The hit rate is that of each batch's distinct rows, short of those that the slice has at hand.
    """

    def __init__(self, share: Share, can_fetch_ahead: bool) -> None:
        self._share, self._can_fetch_ahead, self.cache = share, can_fetch_ahead, share.cache
        self.where = (
            f"{(share.end - share.begin) / max(share.bounds[-1], 1):.0%} here "
            f"({share.served.where}), split over {len(share.exchange.ranks)} ranks by "
            f"{'NCCL' if share.wire.type == 'cuda' else 'gloo'}"
        )

    def take(
        self,
        index: Tensor,
        place: Place,
        ticket: EarlyFetch | None = None,
        coming: Tensor | None = None,
    ) -> tuple[Tensor, EarlyFetch | None]:
        share, exchange, (epoch, batch) = self._share, self._share.exchange, place
        with exchange.idle():
            rows = ticket.rows() if ticket else None
            wants_next = self._can_fetch_ahead and coming is not None
            turn = share.turn(*place)._replace(lacks=rows is None, wants_next=wants_next)
            fetch = Fetch(share, turn, index if rows is None else None)
            with exchange.in_step():
                owed, turns = exchange.meet(turn, fetch.asked)
                if any(other.lacks for other in turns):
                    fetch.request(owed)
                    fetch.serve()
                    fetch.send()
            if rows is None:
                rows = fetch.assemble()
        if not any(other.wants_next for other in turns):
            return rows, None
        return rows, EarlyFetch(share, share.turn(epoch, batch + 1, ahead=True), coming)

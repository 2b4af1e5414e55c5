"""Records which of a generation's tokens were accepted drafts, for the `spec_*` of `meta_info`."""

from array import array
from bisect import bisect_left


class DraftHistory:
    """The steps of one output that verified drafts.

    A stop string or a thinking budget can cut the output inside a step. The accepted drafts behind
    the cut then count as if they had never been proposed.
    """

    def __init__(self) -> None:
        self._starts = array("q")  # the position in the output of each step's first token
        # The totals before each of those steps, and after the last.
        self._proposed, self._accepted = array("q", [0]), array("q", [0])

    def add(self, start: int, num_proposed: int, num_accepted: int) -> None:
        self._starts.append(start)
        self._proposed.append(self._proposed[-1] + num_proposed)
        self._accepted.append(self._accepted[-1] + num_accepted)

    def totals(self, length: int) -> tuple[int, int]:
        """Returns the proposed and the accepted drafts for the output's first `length` tokens."""
        if not (count := bisect_left(self._starts, length)):
            return 0, 0
        proposed, accepted = self._proposed[count], self._accepted[count]
        end = self._starts[count - 1] + accepted - self._accepted[count - 1] + 1
        num_cut = max(0, end - length)
        return proposed - num_cut, accepted - num_cut

    def truncate(self, length: int) -> None:
        """Forgets all but the output's first `length` tokens."""
        count, (proposed, accepted) = bisect_left(self._starts, length), self.totals(length)
        del self._starts[count:], self._proposed[count + 1 :], self._accepted[count + 1 :]
        self._proposed[count], self._accepted[count] = proposed, accepted

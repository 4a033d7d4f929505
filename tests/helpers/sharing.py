"""What the tests of guidance branches look at: which calls shared, and what state is alive."""

import contextlib
import weakref
from unittest import mock

import vidattn
from vidattn.variants.cluster import sharing

CLUSTER = {"type": "cluster", "block": 64, "sparsity": 0.6}


def pattern(calls, layers=1):
    """A letter for every so many main passes: `s` if they ran on another branch's choices, and `-` if not."""
    return "".join("s" if call.shared else "-" for call in calls if call.side is None)[::layers]


@contextlib.contextmanager
def watched(layers=1):
    """Yields an object with the `pattern()` so far, and the `bytes()` of choices that are alive."""
    storages, run = [], sharing.run_planned

    def noting(*arguments):
        results = run(*arguments)
        storages.extend(weakref.ref(x.untyped_storage()) for x in results[2:])
        return results

    with mock.patch.object(sharing, "run_planned", noting), vidattn.record() as calls:
        yield mock.Mock(
            pattern=lambda: pattern(calls, layers),
            bytes=lambda: sum(own.nbytes() for each in storages if (own := each()) is not None),
        )

"""A simulated worker that says it speculates, and whose counters the test sets."""

from itertools import zip_longest

from msgspec.structs import replace

from kvrelay.common.protocol import messages as m


class ScriptedDrafts:
    def __init__(self, sim, role="colocated", drafter="", max_drafts=3, **options):
        self.node = node = sim.add(role, **options)
        self._counts = {}
        method = "draft_model" if drafter else "ngram"
        (hello,) = (message for message in node.outbox if isinstance(message, m.Hello))
        hello.hardware = replace(
            hello.hardware, speculative_method=method, drafter=drafter, max_drafts=max_drafts
        )
        stats = node.worker.stats
        node.worker.stats = lambda: replace(stats(), **self._counts)
        sim.run()

    def decode(self, steps, drafted=0, accepted=0, streams=1, **seconds):
        """In each of `steps` steps, each stream has `drafted` draft tokens and keeps `accepted`."""
        stats, times = self.node.stats, steps * streams
        by_position = zip_longest(stats.accepted_tokens, [times] * accepted, fillvalue=0)
        gains = {
            "steps": steps,
            "tokens_decoded": times * (1 + accepted),
            "tokens_sampled": times * (1 + drafted),
            "drafts": times * bool(drafted),
            "draft_tokens": times * drafted,
            **seconds,
        }
        self._counts |= {name: getattr(stats, name) + gain for name, gain in gains.items()}
        self._counts["accepted_tokens"] = tuple(map(sum, by_position))

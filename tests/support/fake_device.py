"""A fake model, the runner that computes it, and links between such runners.

The fake model's every token depends on all the KV before it, read through the block table at the
moment when the step runs. So a block that is lost, stale, shared or freed too early changes the
answer. With a bounded pool, it depends on the window or on the recurrent state in the same way.
"""

from collections import deque
from concurrent.futures import Future
from functools import reduce

from kvrelay.common.engine.links import LinkClosed, LinkListening, LinkReady, TransferDone
from kvrelay.common.engine.step import FED_FORWARD, StepResult
from kvrelay.common.protocol.request import Logprobs

VOCAB = 1000
BLOCK = 4


def _kv(previous, token):
    return hash((previous, token))


def _next_token(context, seed, choice):
    return hash((*context, seed, choice)) % VOCAB


def fake_mask(grammar, output):
    """The fake grammar allows every seventh token, from one that depends on all the output."""
    return bytes([hash((len(grammar), *output)) % 7])


def fake_grammar_ends(output):
    return bool(output) and output[-1] % 50 == 0


def _masked(token, mask):
    return token if mask is None else token % 994 // 7 * 7 + mask[0]


def _bounded_view(context, retention):
    """What the last token reads of a bounded pool that is as it should be."""
    if retention is None:
        return []
    return context[-retention.window :] if retention.window else [reduce(_kv, context, 0)]


def undisturbed(prompt, choice=0, retention=None):
    """The answer with no engine at all."""
    context, output, grammar = [], [], prompt.sampling.grammar
    for token in prompt.tokens:
        context.append(_kv(context[-1] if context else 0, token))
    while len(output) < prompt.sampling.max_tokens:
        mask = fake_mask(grammar, output) if grammar else None
        read = context + _bounded_view(context, retention)
        output.append(_masked(_next_token(read, prompt.sampling.seed, choice), mask))
        if output[-1] in prompt.sampling.stop_token_ids or (grammar and fake_grammar_ends(output)):
            break
        context.append(_kv(context[-1], output[-1]))
    return output


class Crash(Exception):
    pass


class FakeRunner:
    """Steps run in order, but only when the simulation says so."""

    def __init__(self, num_blocks, poison, retention=None, bounded_blocks=0, wrong=0.0):
        """wrong: as a draft model, the share of its tokens that differ from the model's."""
        self._wrong = wrong
        self.num_blocks, self.bounded_blocks = num_blocks, bounded_blocks
        self.bounded_pool = [[-1] * BLOCK for _ in range(bounded_blocks)]
        self._retention, self._bounded_tables = retention, {}
        self.max_model_len = num_blocks * BLOCK
        self.pool = [[-1] * BLOCK for _ in range(num_blocks)]
        self.queue = deque()
        self.plans = []
        self._poison = poison
        self._rows, self._tables, self._last = {}, {}, {}
        self._unsampled = None

    def forward(self, plan):
        assert self._unsampled is None and len(self.queue) < 2
        self._unsampled = plan
        self.plans.append(plan)

    def sample(self, plan, masks):
        assert plan is self._unsampled
        self._unsampled = None
        self.queue.append((plan, Future(), masks))
        return self.queue[-1][1]

    def run_one(self):
        plan, future, masks = self.queue.popleft()
        for setup in plan.setups:
            self._rows[setup.row], self._tables[setup.row] = setup, dict(enumerate(setup.blocks))
            self._last.pop(setup.row, None)
        for row, index, block in plan.table_writes:
            self._tables[row][index] = block
        for source, destination in plan.block_copies:
            self.pool[destination] = list(self.pool[source])
        for row, index, block in plan.bounded_writes:
            self._bounded_tables[row, index] = block
        snapshots, offset = dict(plan.snapshots), 0
        tokens, result = iter(plan.tokens), StepResult([])
        for entry, (row, start, count) in enumerate(
            zip(plan.rows, plan.starts, plan.counts, strict=True)
        ):
            setup = self._rows[row]
            if setup.sampling.seed == self._poison:
                raise Crash
            context = self._extend(row, start, [next(tokens) for _ in range(count)])
            views = [[]] * count  # what each token reads of the bounded pool
            if self._retention and self._retention.window:
                views = self._extend_window(row, start, context)
            elif self._retention:
                blocks = [snapshots.get(offset + index) for index in range(count)]
                views = self._advance_state(row, start, context, blocks)
            offset += count
            sampled = count if entry < plan.first_chunk else entry in plan.sampled_chunks
            for index in range(count - sampled, count):
                read = context[: start + index + 1] + views[index]
                self._last[row] = self._sample(setup, read, masks, result)
            if plan.num_decodes <= entry < plan.first_chunk:
                del self._last[row]
        result.scores = [[Logprobs(-t, [], []) for t in s.targets] for s in plan.scorings]
        future.set_result(result)

    def _sample(self, setup, read, masks, result):
        token = _next_token(read, setup.sampling.seed, setup.choice)
        wrong = hash((read[-1], 1)) % 100 < 100 * self._wrong
        if setup.sampling.logprobs is not None:
            result.logprobs[len(result.tokens)] = Logprobs(-2.0 if wrong else -0.1, [], [])
        result.tokens.append(_masked((token + wrong) % VOCAB, masks.get(len(result.tokens))))
        return result.tokens[-1]

    def _extend(self, row, start, tokens):
        table = self._tables[row]
        context = [self.pool[table[p // BLOCK]][p % BLOCK] for p in range(start)]
        for position, token in enumerate(tokens, start):
            token = self._last[row] if token == FED_FORWARD else token
            context.append(_kv(context[-1] if context else 0, token))
            self.pool[table[position // BLOCK]][position % BLOCK] = context[-1]
        return context

    def _extend_window(self, row, start, context):
        def block(position):
            return self.bounded_pool[self._bounded_tables[row, position // BLOCK]]

        window = self._retention.window
        for position in range(start, len(context)):
            block(position)[position % BLOCK] = context[position]
        first = max(0, start + 1 - window)
        read = [block(position)[position % BLOCK] for position in range(first, len(context))]
        assert read == context[first:]  # the chunk's earlier tokens read further back
        return [context[max(0, end - window) : end] for end in range(start + 1, len(context) + 1)]

    def _advance_state(self, row, start, context, snapshots):
        state = self.bounded_pool[self._bounded_tables[row, 0]][0] if start else 0
        views = []
        for value, snapshot in zip(context[start:], snapshots, strict=True):
            state = _kv(state, value)
            views.append([state])
            if snapshot is not None:
                self.bounded_pool[snapshot][0] = state
        self.bounded_pool[self._bounded_tables[row, 1]][0] = state
        return views


class FakeLinks:
    """Matches by order alone, as NCCL does, and touches blocks as late as the contract allows."""

    block_bytes = 100
    max_blocks = 3
    bounded_block_bytes = 1000
    max_bounded_blocks = 2

    def __init__(self, wires, runner, events):
        self.open = {}  # link: its queue of transfers
        self._wires = wires  # link: data sent and not yet received
        self._runner = runner
        self._events = events

    def listen(self, link, transport, peer_size):
        self._wires[link] = deque()
        self._events.append(LinkListening(link, "somewhere"))
        self.connect(link, transport, "", peer_size)

    def connect(self, link, transport, address, peer_size):
        self.open[link] = deque()
        self._events.append(LinkReady(link))

    def send(self, link, number, blocks, bounded=False):
        assert 0 < len(blocks) <= (self.max_bounded_blocks if bounded else self.max_blocks)
        if link in self.open:
            self.open[link].append((number, True, len(blocks), blocks, bounded))

    def receive(self, link, number, count, blocks, bounded=False):
        if link in self.open:
            self.open[link].append((number, False, count, blocks, bounded))

    def close(self, link, error=None):
        if self.open.pop(link, None) is not None:
            self._events.append(LinkClosed(link, error))

    def movable(self):
        return [link for link, q in self.open.items() if q and (q[0][1] or self._wires[link])]

    def move(self, link):
        number, sending, count, blocks, bounded = self.open[link].popleft()
        pool = self._runner.bounded_pool if bounded else self._runner.pool
        if sending:
            self._wires[link].append([list(pool[block]) for block in blocks])
        else:
            data = self._wires[link].popleft()
            assert len(data) == count
            for block, content in zip(blocks or [], data, strict=blocks is not None):
                if block >= 0:  # otherwise it is discarded
                    pool[block] = content
        self._events.append(TransferDone(link, number, 0.001))

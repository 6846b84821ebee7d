"""The operations that layers are written in. Every executor implements them."""

from typing import Protocol, TypeVar

# Both are the executor's own, and a layer can do nothing with them but pass them on.
Rows = TypeVar("Rows")  # activations: one row for each token of a step, however many there are
Weight = TypeVar("Weight")  # a vector, a table, or a matrix with its bias
_Weight = TypeVar("_Weight", contravariant=True)


class Operations(Protocol[Rows, _Weight]):
    """An executor may run the calls at once, or record them once and replay the recording.

    So the calls that a model makes must not depend on the step. Arithmetic is in float32, and
    each result is rounded to the executor's type of activations. Shapes are those of one row.

    An operation with `into` adds its result to those rows in place, and returns them.
    """

    @property
    def parallel(self) -> bool:
        """Whether there are other ranks, so that `all_reduce` has work to do."""

    def embed(self, table: _Weight, first_token: int) -> Rows:
        """Look the step's tokens up in [rows, hidden]. Tokens outside those rows give zeros."""

    def norm(self, x: Rows, weight: _Weight, eps: float) -> Rows:
        """RMSNorm of whole rows."""

    def add(self, x: Rows, into: Rows) -> Rows: ...

    def all_reduce(self, x: Rows) -> Rows:
        """Sum over the ranks in place, and return x."""

    def linear(self, x: Rows, matrix: _Weight, into: Rows | None = None) -> Rows:
        """[in] to [out], with the matrix's bias if it has one."""

    def gated_linear(self, x: Rows, matrix: _Weight) -> Rows:
        """[in] to silu(gate) * up, [out], from a gated matrix."""

    def write_kv(
        self,
        qkv: Rows,
        cache: int,
        rope: _Weight,
        q_norm: _Weight | None,
        k_norm: _Weight | None,
        eps: float,
    ) -> Rows:
        """Normalise and rotate each head of q and k, and write k and v to a cache.

        qkv: [(heads + 2 * kv_heads) * head_dim]. It is used up.
        rope: [positions, head_dim]. q_norm, k_norm: [head_dim], both or neither.
        Returns the queries, [heads * head_dim].
        """

    def attend(self, queries: Rows, cache: int, window: int) -> Rows:
        """Causal attention over a cache that `write_kv` has filled. The shape is unchanged.

        window: a query sees this many keys, its own included; 0: all.
        """

    def route(self, x: Rows, router: _Weight, per_token: int, normalise: bool) -> tuple[Rows, Rows]:
        """Each token's experts, best first, and their routing weights, each [per_token].

        A routing weight is the softmax over all experts or, with `normalise`, over those chosen.
        """

    def mix_experts(
        self,
        x: Rows,
        routing: tuple[Rows, Rows],
        gate_up: _Weight,
        down: _Weight,
        into: Rows | None = None,
    ) -> Rows:
        """The chosen experts' gated MLPs, summed with their routing weights: [hidden]."""

"""The operations that layers are written in. Every executor implements them."""

from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar

# Both are the executor's own, and a layer can do nothing with them but pass them on.
Rows = TypeVar("Rows")  # activations: one row for each token of a step, however many there are
Weight = TypeVar("Weight")  # a vector, a table, or a matrix with its bias


class Glu(NamedTuple):
    """How a gated matrix joins its two halves.

    silu: silu(gate) * up. gelu: the same with GELU's tanh form.
    clamped: g * sigmoid(1.702 * g) * (u + 1), where g = min(gate, limit), u = clamp(up, ±limit).
    """

    kind: Literal["silu", "gelu", "clamped"] = "silu"
    limit: float = 0.0


class Routing(NamedTuple):
    """How a router's logits become each token's experts and routing weights.

    Scores are the logits' softmax, or their sigmoids. Experts are ranked by score plus selection
    bias. With groups, a group counts as the sum of its best two, and only the best groups' experts
    can be chosen. A routing weight is the score without the bias, over the sum of those chosen if
    `normalise`, times `scale`, times the expert's own scale.
    """

    per_token: int
    normalise: bool
    sigmoid: bool = False
    groups: int = 1  # equal runs of consecutive experts
    top_groups: int = 1
    scale: float = 1.0


@dataclass(frozen=True, slots=True)
class DeltaWeights(Generic[Weight]):
    """What a gated delta rule needs beside its projections. All are float32."""

    convolution: Weight  # [channels of q, k and v, taps]; the last tap meets the token itself
    log_decay: Weight  # [value_heads]: A_log
    time_bias: Weight  # [value_heads]: dt_bias
    norm: Weight  # [value_dim]


class Operations(Protocol[Rows, Weight]):
    """An executor may run the calls at once, or record them once and replay the recording.

    So the calls that a model makes must not depend on the step. Arithmetic is in float32, and
    each result is rounded to the executor's type of activations. Shapes are those of one row.

    An operation with `into` adds its result to those rows in place, and returns them.

    Caches are numbered through the paged pool and then through the bounded one. A step writes each
    exactly once, in any order, and may attend to one any number of times after that.
    """

    @property
    def parallel(self) -> bool:
        """Whether there are other ranks, so that `all_reduce` has work to do."""

    def embed(self, table: Weight, first_token: int) -> Rows:
        """Look the step's tokens up in [rows, hidden]. Tokens outside those rows give zeros."""

    def norm(self, x: Rows, weight: Weight | None, eps: float) -> Rows:
        """RMSNorm of whole rows."""

    def scale(self, x: Rows, factor: Weight | float) -> Rows:
        """New rows: x times a number, or times a vector that holds one number."""

    def gate(self, x: Rows, gate: Rows, activation: Literal["sigmoid", "gelu"]) -> Rows:
        """New rows: x * activation(gate). The gate is as wide as x, or is one number."""

    def add(self, x: Rows, into: Rows) -> Rows: ...

    def all_reduce(self, x: Rows) -> Rows:
        """Sum over the ranks in place, and return x."""

    def linear(self, x: Rows, matrix: Weight, into: Rows | None = None) -> Rows:
        """[in] to [out], with the matrix's bias if it has one."""

    def gated_linear(self, x: Rows, matrix: Weight) -> Rows:
        """[in] to [out], from a gated matrix, whose `Glu` joins its halves."""

    def head_linear(self, x: Rows, matrices: Weight) -> Rows:
        """[heads * (in + rest)] to [heads * (out + rest)], from a stack of [heads, out, in].

        Each head's first `in` go through its own matrix, and the rest follow unchanged.
        """

    def norm_qk(self, qkv: Rows, cache: int, q_norm: Weight, k_norm: Weight, eps: float) -> Rows:
        """One RMSNorm over all ranks' heads of q, and one over those of k. qkv is used up.

        qkv and the result: as `write_kv` takes them. q_norm, k_norm: for this rank's heads.
        """

    def write_kv(
        self,
        qkv: Rows,
        cache: int,
        rope: Weight,
        q_norm: Weight | None,
        k_norm: Weight | None,
        eps: float,
        *,
        v_norm: bool = False,
        keys_as_values: bool = False,
        kv_scales: Weight | None = None,
    ) -> Rows:
        """Normalise and rotate each head of q and k, and write k and v to a cache.

        qkv: [(heads + 2 * kv_heads) * head_dim]. It is used up.
        rope: [positions, width]. A head's first `width` rotate, i with i + width / 2.
        q_norm, k_norm: [head_dim], both or neither. v_norm: an RMSNorm of v, with no weight.
        keys_as_values: qkv has no v, which is k as it was before its norm and rotation.
        kv_scales: [2] float32, for an FP8 cache, which then holds k and v divided by them.
        Returns the queries, [heads * head_dim].
        """

    def rotate_queries(
        self, queries: Rows, cache: int, rope: Weight, q_norm: Weight | None, eps: float
    ) -> Rows:
        """As `write_kv` with q alone, for a layer that reads another's cache. q is used up."""

    def write_latent(
        self,
        queries: Rows,
        latent: Rows,
        cache: int,
        rope: Weight,
        norm: Weight,
        eps: float,
        *,
        interleaved: bool,
        kv_scales: Weight | None = None,
    ) -> Rows:
        """Write a token's one key to a latent cache, and return the queries. Both are used up.

        queries: [heads * (rank + width)]. latent: [rank + width]. norm: [rank], for the latent's
        first part. rope: [positions, width]: the last `width` of the latent and of each head
        rotate, 2i with 2i + 1 if `interleaved`. Of `kv_scales`, the first serves for both.
        """

    def attend(
        self,
        queries: Rows,
        cache: int,
        window: int,
        *,
        scale: float | None = None,
        sinks: Weight | None = None,
        kv_scales: Weight | None = None,
    ) -> Rows:
        """Causal attention over a cache that this step has written.

        The shape is unchanged, but that a latent cache gives [heads * rank].
        window: a query sees this many keys, its own included; 0: all.
        scale: of the scores; None: head_dim ** -0.5.
        sinks: [heads] float32. Each is one more score in its head's softmax, with no value.
        """

    def delta_rule(
        self, qkvz: Rows, ba: Rows, cache: int, weights: DeltaWeights[Weight], eps: float
    ) -> Rows:
        """Gated DeltaNet between its projections, one token after another. qkvz is used up.

        qkvz: every head's q, then k (key_dim each), then v, then z (value_dim each).
        ba: every value head's b, then a. Consecutive value heads share a key head.
        q, k and v go through a causal convolution and SiLU. q and k are divided by the root of
        their sum of squares plus 1e-6, and q by that of key_dim. Then, for each value head:

            S *= exp(-exp(log_decay) * softplus(a + time_bias))
            S += outer(k, (v - k @ S) * sigmoid(b))
            out = rms_norm(q @ S, norm, eps) * silu(z)

        Returns [value_heads * value_dim]. The bits do not depend on where a chunk ends.
        """

    def route(
        self,
        x: Rows,
        router: Weight,
        routing: Routing,
        selection_bias: Weight | None = None,
        expert_scales: Weight | None = None,
    ) -> tuple[Rows, Rows]:
        """Each token's experts, best first, and their routing weights, each [per_token].

        The router may have a bias of its own. The two vectors are [experts] float32.
        """

    def mix_experts(
        self,
        x: Rows,
        routing: tuple[Rows, Rows],
        gate_up: Weight,
        down: Weight,
        into: Rows | None = None,
    ) -> Rows:
        """The chosen experts' gated MLPs, biases and all, summed with their weights: [hidden]."""

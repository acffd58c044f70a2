"""Counter-based random numbers: a hash of the step's key, the member and the weight's place.

No state passes between weights, so the result is the same on any number of threads.
"""

from llvmlite import ir

from priorwise.kernels.lanes.functions import INT32
from priorwise.kernels.lanes.values import WIDTH, Lanes, vector

INT64 = ir.IntType(64)
_GOLDEN = 0x9E3779B97F4A7C15


class Uniforms:
    """Each call gives a new, independent stream of numbers in [0, 1]."""

    def __init__(
        self,
        builder: ir.IRBuilder,
        element: ir.Type,
        key: ir.Value,
        member: ir.Value,
        row: ir.Value,
    ) -> None:
        self._builder, self._element = builder, element
        self._state = self._split_mix(builder.add(self._split_mix(key), member))
        first = Lanes.splat(builder, builder.trunc(row, INT32)) * WIDTH
        self._place = first + Lanes(builder, vector(INT32)(list(range(WIDTH))))

    def _split_mix(self, x: ir.Value) -> ir.Value:
        """The output function of SplitMix64 (Steele, Lea and Flood, 2014)."""
        b = self._builder
        for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            x = b.mul(b.xor(x, b.lshr(x, INT64(shift))), INT64(multiplier))
        return b.xor(x, b.lshr(x, INT64(31)))

    def __call__(self) -> Lanes:
        b = self._builder
        self._state = b.add(self._state, INT64(_GOLDEN))
        key = self._split_mix(self._state)
        low, high = (Lanes.splat(b, b.trunc(half, INT32)) for half in (key, b.lshr(key, INT64(32))))
        # With one keyed round, every stream would be a shifted copy of every other.
        bits = _scramble(_scramble(self._place + low) ^ high)
        return ((bits >> 1).cast("sitofp", self._element) + 0.5) * 2.0**-31


def _scramble(x: Lanes) -> Lanes:
    """MurmurHash3's finaliser, a bijection in which each input bit reaches each output bit."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)

"""Which op a node's type and number stand for. The numbers are libnd4j's, from its lists of legacy ops."""

import functools

_MASK = 2**64 - 1

CONTROL_TYPE = 119
CONTROL = {30: "switch", 60: "merge", 70: "loop_cond", 80: "next_iteration", 90: "exit", 100: "enter"}
NAMED_TYPE = {"A": 11, "B": 21}  # whose number is the hash of a name

_B_COMPARISONS = (
    "0 equals 1 greater 2 less 4 greater_equal 6 not_equals 7 boolean_and 8 boolean_or 9 boolean_xor "
    "11 less_equal"
)
# By layout and type: the family, which says where operands and settings come from, and the ops by number.
_LEGACY = {
    ("A", 0): (
        "plain",
        "0 abs 1 ceil 2 cos 3 exp 4 floor 5 log 6 neg 8 round 10 sigmoid 11 sign 12 sin 13 softplus 14 sqrt "
        "15 tanh 16 acos 17 asin 18 atan 20 softsign 27 identity 33 relu 63 sinh 64 cosh 65 tan 74 swish "
        "76 rsqrt 77 log1p 78 erf 79 isinf 80 isnan 91 expm1",
    ),
    ("A", 1): ("reduce", "0 mean 1 sum 3 max 4 min 5 norm1 6 norm2 8 prod 20 any 21 all"),
    ("A", 3): (
        "scalar",
        "0 add 1 subtract 2 multiply 3 divide 4 reversedivide 5 reversesubtract 6 maximum 7 less 8 greater "
        "9 equals 10 less_equal 11 not_equals 12 minimum 16 greater_equal",
    ),
    ("A", 5): (
        "plain",
        "0 add 2 divide 3 equals 4 greater 5 less 6 multiply 7 Pow 8 reversesubtract 9 subtract "
        "11 greater_equal 12 less_equal 13 maximum 14 minimum 15 not_equals 18 reversedivide 20 floordiv "
        "21 floormod 22 squaredsubtract",
    ),
    ("B", 0): ("plain", "1 sqrt 3 rsqrt"),
    ("B", 1): ("plain", "0 abs 1 sign 3 neg 4 round 11 reciprocal 12 square 15 identity 17 ceil 18 floor"),
    ("B", 2): ("plain", "1 isinf 2 isnan 3 isfinite 7 boolean_not"),
    ("B", 3): (
        "plain",
        "22 cos 23 exp 24 log 26 sigmoid 27 sin 28 softplus 29 tanh 30 acos 31 asin 32 atan 34 softsign "
        "39 sinh 40 cosh 41 tan 43 swish 44 log1p 45 erf 51 expm1",
    ),
    ("B", 5): ("reduce", "0 mean 2 norm1 3 norm2"),
    ("B", 6): ("reduce", "0 sum 1 max 2 min 3 prod"),
    ("B", 8): ("reduce", "0 any 1 all"),
    ("B", 10): (
        "scalar",
        "0 add 1 subtract 2 multiply 3 divide 4 reversedivide 5 reversesubtract 6 maximum 13 minimum "
        "20 floordiv 21 floormod 31 Pow 35 lrelu 39 relu 40 relu6",
    ),
    ("B", 11): ("scalar", _B_COMPARISONS),
    ("B", 14): (
        "plain",
        "0 add 2 divide 3 multiply 4 Pow 5 reversesubtract 6 subtract 7 maximum 8 minimum 11 reversedivide "
        "18 floordiv 19 floormod 20 squaredsubtract",
    ),
    ("B", 15): ("plain", _B_COMPARISONS),
    ("B", 20): ("plain", "4 lin_space"),
}
LEGACY = {
    (layout, type, int(number)): (family, name)
    for (layout, type), (family, listed) in _LEGACY.items()
    for number, name in zip(listed.split()[::2], listed.split()[1::2], strict=True)
}


@functools.cache
def _hash_table() -> list[int]:
    state, table = 0x544B2FBACAAF1684, []
    for _ in range(256):
        for _ in range(31):
            state ^= state >> 7
            state ^= state << 11 & _MASK
            state ^= state >> 10
        table.append(state)
    return table


def name_hash(name: str) -> int:
    value, table = 0xBB40E64DA205B064, _hash_table()
    for byte in name.encode():
        for entry in (table[byte], table[0]):
            value = (value * 7664345821815920749 & _MASK) ^ entry
    return value - 2**64 if value >> 63 else value

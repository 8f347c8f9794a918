"""Edge bugs written after the design's weights were set. Tuning on them would spoil them."""

from tests.sweeping.edge_bugs import Bug

SHORT, FROM_8, LONG = (1, 64), (8, 2048), (1, 5000)
TYPES = ["float32", "float16", "int32"]
HELD_OUT_SEEDS = range(7001, 7011)
HELD_OUT = [
    Bug("n % 256 == 255", {"n": LONG}, (255,)),
    Bug("n > 4096 and n % 64 == 1", {"n": LONG}, (4097,)),
    Bug("n == 2049", {"n": LONG}, (2049,)),
    Bug("n % 1024 == 0 and n > 1024", {"n": LONG}, (2048,)),
    Bug("1024 < n < 1056", {"n": LONG}, (1025,)),
    Bug("n % 48 == 47", {"n": FROM_8}, (47,)),
    Bug("n == 9", {"n": FROM_8}, (9,)),
    Bug("n % 128 == 127 and n > 600", {"n": FROM_8}, (639,)),
    Bug("m == 17 and n % 8 == 0", {"m": SHORT, "n": SHORT}, (17, 8)),
    Bug("m % 8 == 7 and n % 8 == 1 and n > 8", {"m": SHORT, "n": SHORT}, (7, 9)),
    Bug("m == 64 and n == 1", {"m": SHORT, "n": SHORT}, (64, 1)),
    Bug("m > 4 and k > 128 and k % 64 == 1", {"m": SHORT, "k": FROM_8}, (5, 129)),
    Bug("m > 5 and k > 32 and k % 16 == 15", {"m": (1, 200), "k": (1, 700)}, (6, 47)),
    Bug("m > 1 and k > 256 and k % 128 == 1", {"m": (1, 500), "k": LONG}, (2, 257)),
    Bug("m % 32 == 31 and k > 1024", {"m": (1, 500), "k": FROM_8}, (31, 1025)),
    Bug("m < 4 and k % 256 == 0", {"m": (1, 500), "k": FROM_8}, (1, 256)),
    Bug("m % 64 == 1 and m > 64 and k % 4 != 0", {"m": FROM_8, "k": SHORT}, (65, 1)),
    Bug("m % 128 == 0 and k % 32 == 0", {"m": FROM_8, "k": LONG}, (128, 32)),
    Bug("m == 2 and k > 100", {"m": SHORT, "k": LONG}, (2, 101)),
    Bug("m % 32 == 1 and m > 1 and k % 32 == 31", {"m": LONG, "k": FROM_8}, (33, 31)),
    Bug(
        "dtype == 'float16' and n % 64 == 63 and n > 64",
        {"n": LONG, "dtype": TYPES},
        (127, "float16"),
    ),
    Bug(
        "dtype == 'int32' and m == 1 and k % 32 == 1 and k > 1",
        {"m": SHORT, "k": FROM_8, "dtype": TYPES},
        (1, 33, "int32"),
    ),
    Bug(
        "causal and n % tile == 1 and n > tile and tile == 64",
        {"n": LONG, "tile": [16, 32, 64], "causal": [False, True]},
        (65, 64, True),
    ),
    Bug(
        "b > 1 and m % 16 == 1 and m > 16 and k > 32",
        {"b": (1, 8), "m": SHORT, "k": FROM_8},
        (2, 17, 33),
    ),
    Bug("m == 1 and n == 1 and k > 512", {"m": SHORT, "n": SHORT, "k": FROM_8}, (1, 1, 513)),
    Bug(
        "m % 8 == 0 and n % 8 == 7 and k % 32 == 1",
        {"m": SHORT, "n": SHORT, "k": FROM_8},
        (8, 7, 33),
    ),
    Bug("m > n and k % 64 == 0", {"m": SHORT, "n": SHORT, "k": LONG}, (2, 1, 64)),
    Bug("n % 7 == 3 and n > 50", {"n": LONG}, (52,)),
]

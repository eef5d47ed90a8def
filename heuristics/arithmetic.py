"""Integer helpers for tile sizes."""


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def ceil_pow2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def floor_pow2(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def is_pow2(n: int) -> bool:
    return n > 0 and n & (n - 1) == 0


def clamp(n: int, low: int, high: int) -> int:
    return max(low, min(n, high))


def powers_of_two(low: int, high: int) -> list[int]:
    """low, 2 × low, ... up to high."""
    return [low << shift for shift in range((high // low).bit_length())]

"""The instruction sets that can be executed, their bit fields, and the two ways in which an execution fails."""

# Architectures that share their encodings, under tinygrad's names. RDNA2's encodings are not among those it has.
ENCODINGS = {
    **dict.fromkeys(("gfx906", "gfx908", "gfx90a", "gfx942", "gfx950"), "cdna"),
    "gfx1100": "rdna3",
    "gfx1201": "rdna4",
}


class KernelFault(Exception):
    """The kernel did something invalid, such as touching memory outside its arrays."""


class Unsupported(Exception):
    """The kernel may be valid, but it cannot be executed here."""


def bits(word, high, low):
    """The field that AMD's manuals write as [high:low]."""
    return (word >> low) & ((1 << (high - low + 1)) - 1)


def bit(word, position):
    return bits(word, position, position)


def signed_bits(word, high, low):
    return bits(word, high, low) - (bit(word, high) << (high - low + 1))

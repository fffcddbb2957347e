"""The stated limits, all far above real use. Input past one of them is refused at once."""

MAX_SIZE = 2**40
"""Any one size, stride, dilation or padding."""
MAX_ELEMENTS = 2**48
"""Elements in one array."""
MAX_GROUPS = 2**20
"""Groups of a grouped GEMM."""
MAX_EXPERTS = 4096
"""Experts that tokens are sorted among. Their counts have to fit in shared memory."""
MAX_CAUSAL_TAPS = 32
"""Taps of a causal convolution."""

MAX_EXPRESSION_LENGTH = 4096
"""Characters."""
MAX_EXPRESSION_DEPTH = 100
"""Operations applied one to the result of another."""
MAX_EXPRESSION_NAMES = 32
"""Names of the user's choice in one expression."""
MAX_GRADIENTS = 6
"""Arrays of a norm's epilogue whose gradients one call gives."""

MAX_FILE_BYTES = 16 * 2**20
"""A JSON or TOML problem file."""
MAX_FILE_NESTING = 16
"""Brackets open at once in a JSON or TOML problem file."""
MAX_LOG_BYTES = 2**30
"""An MIOpen log, which is read line by line."""
MAX_LINE_LENGTH = 2**20
"""Characters in one line of an MIOpen log."""
MAX_COMMANDS_LENGTH = 2**26
"""Characters in all the different commands of an MIOpen log."""
MAX_PROBLEMS = 100_000
"""Entries in one file; in a log, different commands."""

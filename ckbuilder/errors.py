"""The exceptions that ckbuilder raises."""


class CkBuilderError(Exception):
    """The base of every error of this library, apart from pydantic's `ValidationError`."""


class ArgumentError(CkBuilderError, ValueError):
    """An argument has the wrong shape, type, device or value. Nothing was written."""


class UnsupportedProblem(CkBuilderError):
    """No kernel fits the problem on this target. The message gives every reason."""


class ProblemFileError(CkBuilderError, ValueError):
    """A problem file, tuning file or bundle cannot be read."""


class CompilerError(CkBuilderError):
    """A compiler is missing, refused a kernel or crashed. `log` holds what it printed."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(f"{message}\n{log}" if log else message)
        self.log = log


class DeviceError(CkBuilderError):
    """The runtime could not allocate memory, or load or launch a kernel."""

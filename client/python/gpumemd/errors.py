"""The exceptions that gpumemd raises."""


class Error(RuntimeError):
    """A failure. `code` is its canonical gRPC name, such as "RESOURCE_EXHAUSTED"."""

    def __init__(self, message: str, code: str = "FAILED_PRECONDITION") -> None:
        super().__init__(message)
        self.code = code


class InvalidArgumentError(Error, ValueError):
    """An argument that is wrong whatever the state of the system."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "INVALID_ARGUMENT")


class RunFinishedError(Error):
    """The job that a standby waited on has finished and needs no successor."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "ALREADY_EXISTS")

"""The error for a request that cannot be served as it is written."""


class InvalidRequest(ValueError):
    """`param` is the path of the field at fault, such as `messages[0].role`."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.param = param
        self.code = code

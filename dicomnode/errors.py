"""The errors that are the input's fault and not ours."""


class Refusal(Exception):
    """The input cannot give a right result. The message names the cause and the remedy.

    A command exits with status 2 and the node holds the case. `waiver` is set where a person may
    accept the risk: it names exactly what `release` would accept.
    """

    state = "held"

    def __init__(self, message: str, waiver: str = "") -> None:
        super().__init__(message)
        self.waiver = waiver


class NotApplicable(Refusal):
    """Nothing is wrong with the input, but it is not work for this pipeline (a pelvis has no lungs)."""

    state = "skipped"


class Waiting(Refusal):
    """What is missing comes in the normal run of things (a planning set before its first CBCT)."""

    state = "waiting"

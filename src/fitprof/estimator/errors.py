"""Why a step cannot be estimated."""


class Obstacle(RuntimeError):
    """The step does something that an estimate cannot follow."""


class NeedsValues(Obstacle):
    """The step depends on values, which a run on shapes does not have."""

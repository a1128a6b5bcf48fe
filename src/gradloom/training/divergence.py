"""The error that ends a run whose numbers are no longer finite."""

import math


def diverged(sign: str) -> FloatingPointError:
    return FloatingPointError(
        f"training diverged: {sign}; try a lower learning rate, and check the data for NaN, and a loss of "
        "your own for batches of only ignored labels. With debug=True, fit names the op that made it"
    )


def check_loss(loss: float, where: str) -> None:
    if not math.isfinite(loss):
        raise diverged(f"the loss is {'NaN' if math.isnan(loss) else 'infinite'} {where}")

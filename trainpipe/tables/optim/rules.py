"""The built-in row optimizers. Each gives its state and its factors to the formula in base.py."""

from __future__ import annotations

from trainpipe.tables.optim import plain as classes
from trainpipe.tables.optim.base import Factors, RowOptimizer, State


class SGDRule(RowOptimizer):
    """The rule of SGD: `w -= lr g`."""

    kind = "sgd"
    plain = classes.SparseSGD
    fused_name = "EXACT_SGD"


class AdagradRule(RowOptimizer):
    """The rule of Adagrad: `s += g^2; w -= lr g / (sqrt(s) + eps)`."""

    kind = "adagrad"
    plain = classes.SparseAdagrad
    fused_name = "EXACT_ADAGRAD"
    state = (State("sum", "momentum1"),)


class RowWiseAdagradRule(RowOptimizer):
    """The rule of row-wise Adagrad: `s += mean(g^2); w -= lr g / (sqrt(s) + eps)`."""

    kind = "rowwise_adagrad"
    plain = classes.RowWiseAdagrad
    fused_name = "EXACT_ROWWISE_ADAGRAD"
    state = (State("sum", "momentum1", row_wise=True),)


class AdamRule(RowOptimizer):
    """The rule of SparseAdam: `w -= lr (m / c1) sqrt(c2) / (sqrt(v) + eps)`, with `c = 1 - beta^step`."""

    kind = "adam"
    plain = classes.SparseAdam
    state = (State("exp_avg", "momentum1"), State("exp_avg_sq", "exp_avg_sq"))

    def factors(self, lr: float, step: int) -> Factors:
        first, second = (1 - beta**step for beta in self.betas)
        return super().factors(lr, step)._replace(rate=lr * second**0.5 / first)


class AdamWRule(RowOptimizer):
    """The rule of AdamW: `w -= lr (m / c1) / (sqrt(v / c2) + eps)`, with `c = 1 - beta^step`."""

    kind = "adamw"
    plain = classes.SparseAdamW
    fused_name = "ADAM"
    state = AdamRule.state

    def factors(self, lr: float, step: int) -> Factors:
        first, second = (1 - beta**step for beta in self.betas)
        return super().factors(lr, step)._replace(rate=lr / first, root_scale=second**-0.5)


class PartialRowWiseAdamRule(AdamWRule):
    """The rule of AdamW with one `v` for each row, which follows `mean(g^2)`."""

    kind = "partial_rowwise_adam"
    plain = classes.PartialRowWiseAdam
    fused_name = "PARTIAL_ROWWISE_ADAM"
    state = (State("exp_avg", "momentum1"), State("exp_avg_sq", "exp_avg_sq", row_wise=True))


RULES = (SGDRule, AdagradRule, RowWiseAdagradRule, AdamRule, AdamWRule, PartialRowWiseAdamRule)

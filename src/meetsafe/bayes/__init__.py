"""Bayesian layers, as Ávila et al. (2025) use them, and Bayesian copies of trained models.

A Bayesian layer keeps a distribution over its weights, and draws from it on every call.

- The "mean-field" posterior is `w = mean + softplus(rho) * e`, with `e ~ N(0, 1)` for each weight
  ([Blundell et al. 2015](https://arxiv.org/abs/1505.05424)).
- The "mnf" posterior is `w = z * mean + softplus(rho) * e`, where a normalising flow draws one `z`
  for each input or filter ([Louizos and Welling 2017](https://arxiv.org/abs/1703.01961)).
"""

from meetsafe.bayes.conversion import convert
from meetsafe.bayes.layers import BayesianConv2d, BayesianLinear, is_bayesian, kl
from meetsafe.bayes.sampling import sample

__all__ = ["BayesianConv2d", "BayesianLinear", "convert", "is_bayesian", "kl", "sample"]

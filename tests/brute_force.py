"""The exact posterior of the one-level models by dense grids, from the formulas and scipy.stats alone."""

from types import SimpleNamespace

import numpy as np
from scipy import stats

# Grids are finest near zero. Rates are relative to the pooled rate.
_T = np.arange(-900, 901) * 0.005
U, U_STEP = np.sinh(_T), np.cosh(_T)
_LEVELS = np.flatnonzero((abs(U) < 18) & (np.arange(len(U)) % 4 == 0))


def spread(nodes, sd=0.5, upper=3.0, centre=0.0):
    """Midpoints and prior masses for a normal that is cut off at 0 and `upper`."""
    t = (np.arange(nodes) + 0.5) / nodes * np.arcsinh(upper / 0.3)
    return 0.3 * np.sinh(t), np.cosh(t) * stats.norm.pdf(0.3 * np.sinh(t), centre, sd)


def _posterior(log_likelihood, masses, level_centre=0.0, level_sd=2.0, between=(0.5, 3.0)):
    """`log_likelihood` is (settings, groups, U), and `masses` is the prior mass of each setting."""
    peak = log_likelihood.max(-1, keepdims=True)
    likelihood = np.exp(log_likelihood - peak)
    likelihood[likelihood < 1e-100] = 0  # subnormal numbers are slow
    level = U[_LEVELS]
    log_prior = np.log(masses)[:, None] + peak.sum(1) + stats.norm.logpdf(level, level_centre, level_sd)
    log_prior += np.log(U_STEP[_LEVELS])
    powers = np.stack([likelihood * U**k for k in range(3)])
    slices = []
    for sd, mass in zip(*spread(48, *between), strict=True):
        kernel = np.exp(-0.5 * ((U[:, None] - level) / sd) ** 2) * U_STEP[:, None]
        kernel[kernel < 1e-100] = 0
        kernel /= kernel.sum(0)
        marginal, first, second = np.tensordot(powers, kernel, 1)
        marginal = np.maximum(marginal, 1e-150)
        log_joint = np.log(mass) + log_prior + np.log(marginal).sum(1)
        joint = np.exp(log_joint - log_joint.max())
        joint[joint < 1e-100] = 0
        variance = second / marginal - (first / marginal) ** 2
        sums = {
            "mass": joint.sum(),
            "density": (np.tensordot(joint[:, None] / marginal, kernel.T, 1) * likelihood).sum(0),
            "z": (joint[:, None] * (1 - variance / sd**2)).sum((0, 2)),
            "new": np.array([joint.sum(0) @ np.exp(k * level + (k * sd) ** 2 / 2) for k in (1, 2)]),
            "between_sd": joint.sum() * np.array([sd, sd**2]),
        }
        slices.append((log_joint.max(), sums))
    top = max(height for height, _ in slices)
    total = {name: sum(np.exp(height - top) * sums[name] for height, sums in slices) for name in slices[0][1]}
    return {name: value / total["mass"] for name, value in total.items()}


def _results(total, pooled, interval):
    density = total["density"]
    mean = density @ np.exp(U)
    cumulative = np.cumsum(density, -1) - density / 2
    lower, upper = np.exp([np.interp([0.5 - interval / 2, 0.5 + interval / 2], row, U) for row in cumulative]).T
    return SimpleNamespace(
        estimate=pooled * mean,
        sd=pooled * np.sqrt(density @ np.exp(2 * U) - mean**2),
        lower=pooled * lower,
        upper=pooled * upper,
        z=total["z"],
        collective=pooled * total["new"][0],
        new_sd=pooled * np.sqrt(total["new"][1] - total["new"][0] ** 2),
        between_sd=total["between_sd"][0],
    )


def any_model(group, exposure, log_pmf, masses, pooled, interval=0.9, **prior):
    """Any likelihood: `log_pmf(mean)` maps means of shape (cells, U) to (settings, cells, U)."""
    cells = log_pmf(np.asarray(exposure)[:, None] * pooled * np.exp(U))
    by_group = np.stack([cells[:, np.asarray(group) == label].sum(1) for label in np.unique(group)], axis=1)
    return _results(_posterior(by_group, masses, **prior), pooled, interval)


def frequency(book, shock=True, interval=0.9, shock_prior=(), **prior):
    """For a frame of cells: scheme, exposure, claims."""
    claims = book["claims"].to_numpy()[:, None]
    pooled = max(claims.sum(), 0.5) / book["exposure"].sum()
    cv, masses = spread(20, *shock_prior) if shock else (None, np.ones(1))

    def log_pmf(mean):
        if not shock:
            return stats.poisson.logpmf(claims, mean)[None]
        shape = cv[:, None, None] ** -2
        return stats.nbinom.logpmf(claims, shape, shape / (shape + mean))

    return any_model(book["scheme"].to_numpy(), book["exposure"].to_numpy(), log_pmf, masses, pooled, interval, **prior)


def log_claim_cv(book, median=1.5, log_sd=1.0):
    """The mean and sd of log claim_cv, written as the docs state it."""
    a, b, rows, claims = [], [], 0, 0
    for part in book.partition_by("scheme"):
        x, n = part["paid"].to_numpy(), part["claims"].to_numpy()
        if len(x) > 1:
            a.append((x**2 / n).sum() - x.sum() ** 2 / n.sum())
            b.append((len(x) - 1) * (x.sum() ** 2 - (x**2).sum()) / (n.sum() ** 2 - (n**2).sum()))
            rows, claims = rows + len(x), claims + n.sum()
    if not a:
        return np.log(median), log_sd
    a, b = np.array(a), np.array(b)
    c = max(np.sqrt(a.sum() / b.sum()), 0.01)
    v = max((1 + c**2 * rows / claims) / (2 * (rows - len(a))), ((a / a.sum() - b / b.sum()) ** 2).sum() / 4)
    s2 = log_sd**2
    return (s2 * np.log(c) + v * np.log(median)) / (s2 + v), np.sqrt(s2 * v / (s2 + v))


def severity(book, interval=0.9, claim_cv=None, claim_cv_prior=(), **prior):
    """For a frame of rows with claims: scheme, claims, paid."""
    totals = book.group_by("scheme").sum().sort("scheme")
    paid, claims = (totals[name].to_numpy()[:, None] for name in ("paid", "claims"))
    pooled = paid.sum() / claims.sum()
    mean, sd = log_claim_cv(book, *claim_cv_prior)
    scores, shares = np.polynomial.hermite_e.hermegauss(1 if claim_cv else 3)
    fits = []
    for score in scores:
        shape = claims / (claim_cv or np.exp(mean + sd * score)) ** 2
        log_likelihood = stats.gamma.logpdf(paid, shape, scale=claims * pooled * np.exp(U) / shape)
        fits.append(_posterior(log_likelihood[None], np.ones(1), **prior))
    mixed = {name: np.average([fit[name] for fit in fits], axis=0, weights=shares) for name in fits[0]}
    return _results(mixed, pooled, interval)

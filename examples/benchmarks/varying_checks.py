"""A fit's public results beside NUTS's figures, the truth, and the next year's claims."""

import numpy as np
import polars as pl
from scipy.special import logsumexp, xlogy
from scipy.stats import nbinom

KEYS = ["quantity", "level"]
HORIZON = 3  # periods that are forecast
STANDARD_ERRORS = 3  # of NUTS's, that are taken off each gap
SCORE_DRAWS = 1000


def estimates(case, fit, horizon=HORIZON):
    """Every published figure, with its sd and interval where it has them."""

    def rows(frame, quantity, *ids, estimate="estimate"):
        level = pl.concat_str(ids, separator="|") if ids else pl.lit("all")
        doubt = ["sd", "lower", "upper"] if estimate in ("estimate", "mean") else []
        return frame.select(*doubt, quantity=quantity, level=level, estimate=estimate)

    parts = [
        rows(fit.groups_, pl.lit("scheme"), "scheme"),
        rows(
            fit.population_.filter(pl.col("parameter") != "claim_cv"),
            pl.lit("population"),
            "parameter",
            estimate="mean",
        ),
        rows(pl.DataFrame({"rate": fit.collective_}), pl.lit("collective"), estimate="rate"),
    ]
    if case.drifting or case.pairs is not None:
        parts.append(rows(fit.effects_, "factor", "level"))
    if case.drifting:
        parts.append(rows(fit.paths_, pl.lit("path"), "scheme", "year"))
        parts.append(rows(fit.paths_.unique("scheme"), pl.lit("lasting"), "scheme", estimate="lasting"))
        parts.append(rows(fit.forecast(horizon), pl.lit("forecast"), "scheme", "year"))
    if case.dispersion:
        parts.append(rows(fit.dispersions_, pl.lit("shock"), fit.dispersions_.columns[0]))
    if case.crossed:
        units = fit.groups_.select("scheme").join(case.table.select("vehicle").unique(), how="cross")
        units = units.with_columns(price=fit.predict(units.with_columns(exposure=1.0, claims=1)))
        parts.append(rows(units, pl.lit("price"), "scheme", "vehicle", estimate="price"))
    return pl.concat(parts, how="diagonal")


def gaps(case, fit, theirs):
    """Each figure's gap from NUTS's in posterior sd: `raw`, and `net` of NUTS's standard errors."""
    ours = estimates(case, fit)
    both = ours.join(theirs, KEYS, suffix="_nuts", validate="1:1")
    assert ours.height == both.height == theirs.height, "the two do not give the same figures"
    columns = {}
    for measure, gap in (("mean", pl.col("estimate") - pl.col("mean")), ("sd", pl.col("sd") - pl.col("sd_nuts"))):
        columns[f"{measure}_raw"] = gap / pl.col("sd_nuts")
        columns[f"{measure}_net"] = (gap.abs() - STANDARD_ERRORS * pl.col(f"{measure}_error")).clip(0) / pl.col(
            "sd_nuts"
        )
    return both.select(*KEYS, **columns)


def covered(case, fit):
    """For each quantity, the share of true values that lie within their intervals."""
    truth = pl.concat(frame.with_columns(quantity=pl.lit(name)) for name, frame in case.truth.items())
    both = estimates(case, fit, horizon=1).join(truth, KEYS, validate="1:1")
    return dict(both.group_by("quantity").agg(pl.col("truth").is_between("lower", "upper").mean()).rows())


def scores(case, fit, rng):
    """The next year's mean deviance a row, and for counts their mean negative log predictive probability."""
    later = case.later
    claims, expected = later["claims"].to_numpy(), fit.predict(later)
    if case.family == "severity":
        ratio = later["paid"].to_numpy() / expected
        return {"deviance": np.average(2 * (ratio - 1 - np.log(ratio)), weights=claims)}
    exposure = later["exposure"].to_numpy()
    deviance = 2 * (xlogy(claims, claims / expected) - claims + expected)
    if case.dispersion:
        shocks = later.join(fit.dispersions_, fit.dispersions_.columns[0], maintain_order="left")
        mean, sd = shocks.select("estimate", "sd").to_numpy().T
    else:
        mean, sd = fit.population_.filter(parameter="shock_cv").select("mean", "sd").row(0)
    # shock_cv is taken as a lognormal with its published mean and sd, apart from θ.
    variance, means = np.log1p((sd / mean) ** 2), exposure * fit.draws(SCORE_DRAWS, later["scheme"])
    shape = (mean * rng.lognormal(-variance / 2, np.sqrt(variance), means.shape)) ** -2
    log_chance = logsumexp(nbinom.logpmf(claims, shape, shape / (shape + means)), 0) - np.log(SCORE_DRAWS)
    return {"deviance": deviance.mean(), "log_score": -log_chance.mean()}

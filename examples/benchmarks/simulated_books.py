"""Books with known truth for the benchmarks, made without any of credflow's code."""

import numpy as np
import polars as pl

ROLES = {
    "frequency": {"group": "scheme", "period": "year", "claims": "claims", "exposure": "exposure"},
    "severity": {"group": "scheme", "claims": "claims", "amount": "paid"},
}


def book(rng, years, *, claims=7.0, size_sd=1.0, between_sd=0.3, shock_cv=0.2, claim_cv=1.5):
    """Scheme-years, where `years` holds each scheme's number of them and `claims` is the median cell's mean."""
    schemes = len(years)
    scheme = np.repeat(np.arange(schemes), years)
    year = np.arange(len(scheme)) - np.repeat(np.cumsum(years) - years, years)
    exposure = claims / 0.07 * rng.lognormal(0, size_sd, schemes)[scheme] * rng.lognormal(0, 0.2, len(scheme))
    rate, mean_claim = rng.lognormal(np.log([[0.07], [2000]]), between_sd, (2, schemes))[:, scheme]
    count = rng.poisson(exposure * rate * rng.gamma(shock_cv**-2, shock_cv**2, len(scheme)))
    paid = np.where(count > 0, np.maximum(mean_claim * rng.gamma(count / claim_cv**2, claim_cv**2), 0.01), 0)
    return pl.DataFrame({"scheme": scheme, "year": year, "exposure": exposure, "claims": count, "paid": paid})


def random_book(rng, most_schemes=5000):
    """3 or more schemes over up to 8 years, thin or thick, with spreads from the default prior."""

    def log_uniform(low, high):
        return np.exp(rng.uniform(np.log(low), np.log(high)))

    while True:
        schemes, years = round(log_uniform(3, most_schemes)), rng.integers(1, 9)
        spans = np.where(rng.random(schemes) < 0.3, rng.integers(1, years + 1, schemes), years)
        between_sd, shock_cv = abs(rng.normal(0, 0.5, 2))
        spreads = {"between_sd": between_sd, "shock_cv": shock_cv, "claim_cv": log_uniform(0.5, 4)}
        table = book(rng, spans, claims=log_uniform(0.2, 50), size_sd=rng.uniform(0.5, 1.5), **spreads)
        if table["claims"].sum():  # else there is no severity to fit
            return table


def lognormal_claims(rng, between_sd):
    """A row a claim for 150 schemes, with log-sd 1.5, and each scheme's true mean claim."""
    counts = np.maximum(rng.lognormal(np.log(20), 1, 150).round(), 1).astype(int)
    truth = 2000 * rng.lognormal(0, between_sd, 150)
    scheme = np.repeat(np.arange(150), counts)
    paid = truth[scheme] * rng.lognormal(-(1.5**2) / 2, 1.5, len(scheme))
    return pl.DataFrame({"scheme": scheme, "paid": paid}), truth

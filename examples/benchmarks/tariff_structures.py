"""ANAM with time-varying, dispersed and spatial credibility, on simulated books whose truth is known.

python examples/benchmarks/tariff_structures.py [--books 20] [--only spatial]
"""

import warnings

import click
import numpy as np
import polars as pl
from accuracy import show
from scipy.special import expit

import credflow as cf
from credflow.metrics.deviance import poisson_deviance

YEARS = 6  # and one more, which is scored


def with_classes(rng, cells, share, shock=1.0):
    """A row for each cell's light and heavy class, which costs twice as much. `mean` is its true expected claims."""
    rows = [
        cells.with_columns(heavy=heavy, exposure=pl.col("exposure") * part, shock=shock)
        for heavy, part in ((False, 1 - share), (True, share))
    ]
    book = pl.concat(rows).with_columns(mean=pl.col("exposure") * pl.col("rate") * (1 + pl.col("heavy")))
    return book.with_columns(claims=rng.poisson(book["mean"] * book["shock"]))


def scheme_years(rng, schemes):
    scheme, year = np.divmod(np.arange(schemes * (YEARS + 1)), YEARS + 1)
    exposure = 150 * rng.lognormal(0, 0.7, schemes)[scheme]
    return pl.DataFrame({"broker": scheme % 10, "scheme": scheme, "year": year, "exposure": exposure}), scheme, year


def drifting(rng, nested=False, schemes=60):
    """The heavy class grows, and so a good or a bad year would pass for its effect."""
    cells, scheme, year = scheme_years(rng, schemes)
    lags = abs(np.subtract.outer(range(YEARS + 1), range(YEARS + 1)))
    paths = rng.multivariate_normal(np.zeros(YEARS + 1), 0.2**2 + 0.4**2 * 0.8**lags, schemes).ravel()
    log_rate = paths + rng.normal(0, 0.15, YEARS + 1)[year] + nested * rng.normal(0, 0.3, 10)[scheme % 10]
    share = expit(rng.normal(0, 1, schemes)[scheme] + 0.6 * (year - YEARS / 2))
    book = with_classes(rng, cells.with_columns(rate=0.1 * np.exp(log_rate)), share)
    settings = {"group": ["broker", "scheme"] if nested else "scheme", "period": "year"}
    return book, settings | {"credibility": cf.NegativeBinomialFrequency(dynamics="ar1")}


def dispersed(rng, schemes=120):
    """A third of the schemes have wild years, and the rest steady ones."""
    cells, scheme, _ = scheme_years(rng, schemes)
    shape = np.where(scheme % 3, 0.05, 0.9) ** -2
    cells = cells.with_columns(trade=scheme % 3, rate=0.1 * rng.lognormal(0, 0.25, schemes)[scheme])
    book = with_classes(rng, cells, expit(rng.normal(0, 1, schemes))[scheme], rng.gamma(shape, 1 / shape))
    return book, {"group": "scheme", "period": "year", "credibility": cf.NegativeBinomialFrequency(dispersion="trade")}


def spatial(rng, crossed=False, side=20):
    """Areas in which the heavy class is as smooth on the map as the risk is, though the two are independent."""
    area, zone, year = (index.ravel() for index in np.indices((side**2, 4 if crossed else 1, 2)))
    points = np.column_stack(np.divmod(np.arange(side**2), side))
    waves = np.cos(points @ rng.normal(0, 5 / side, (2, 60)) + rng.uniform(0, 2 * np.pi, 60))
    risk, mix = waves.reshape(-1, 2, 30).sum(2).T / 15**0.5
    log_rate = (0.4 * risk + rng.normal(0, 0.1, side**2))[area] + crossed * rng.normal(0, 0.3, 4)[zone]
    cells = pl.DataFrame({"area": area, "east": points[area, 0], "north": points[area, 1], "zone": zone})
    exposure = (10 if crossed else 40) * rng.lognormal(0, 0.7, side**2)[area]
    cells = cells.with_columns(year=YEARS - year, exposure=exposure, rate=0.1 * np.exp(log_rate))
    settings = {"group": "area", "crossed": "zone" if crossed else None, "coordinates": ("east", "north")}
    return with_classes(rng, cells, expit(2 * mix)[area]), settings | {"credibility": cf.NegativeBinomialFrequency()}


BOOKS = {
    "time-varying": drifting,
    "time-varying, nested": lambda rng: drifting(rng, nested=True),
    "own dispersion": dispersed,
    "spatial": spatial,
    "spatial, crossed": lambda rng: spatial(rng, crossed=True),
}


def one_book(book, settings):
    """For the structure and then for one level: the class's relativity, and the deviance to expect in the last year."""
    train, test = book.filter(pl.col("year") < YEARS), book.filter(year=YEARS)
    group = settings["group"] if isinstance(settings["group"], str) else settings["group"][-1]
    plain = {"credibility": cf.NegativeBinomialFrequency(), "group": group, "period": settings.get("period")}
    features = ["heavy", *filter(None, [settings.get("crossed")])]  # one level takes a crossed factor as a feature
    found = []
    for own in (settings | {"features": ["heavy"]}, plain | {"features": features, "categorical_features": features}):
        model = cf.ANAM(**own, exposure="exposure", hidden_sizes=[], interactions=None).fit(train, "claims")
        light, heavy = model.category_tables()["heavy"]["contribution"]
        found += [np.exp(heavy - light), poisson_deviance(test["mean"].to_numpy(), model.predict(test)).mean()]
    return found


@click.command()
@click.option("--books", default=20)
@click.option("--only", multiple=True, type=click.Choice(list(BOOKS)))
@click.option("--seed", default=2027)
def main(books, only, seed):
    warnings.simplefilter("ignore", cf.PricingWarning)
    for name in only or BOOKS:
        rng = np.random.default_rng(seed)
        own, loss, plain, plain_loss = np.array([one_book(*BOOKS[name](rng)) for _ in range(books)]).T
        gain = plain_loss - loss
        row = {"book": name, "mean": own.mean(), "rmse": np.sqrt(np.mean((own - 2) ** 2))}
        row |= {"one_level_rmse": np.sqrt(np.mean((plain - 2) ** 2)), "excess": loss.mean()}
        row |= {"one_level_excess": plain_loss.mean(), "gain_in_se": gain.mean() / gain.std(ddof=1) * books**0.5}
        show(pl.DataFrame([row]))


if __name__ == "__main__":
    main()

"""Time-varying, dispersed and spatial models in PyMC, from the formulas and none of credflow's code.

A scheme's lasting level is integrated out of its path. It and the forecasts are normal given a draw, so their moments
are worked out exactly at each draw, which leaves less Monte Carlo error than drawing them. So are those of a scheme
with its own dispersion, on a grid: its draws have so long a tail that they understate both its sd and their own error.
"""

from functools import cached_property
from itertools import product

import numpy as np
import nutpie
import polars as pl
import pymc as pm
import pytensor.tensor as pt
from exact import LEVEL_SD, SHARES, claim_cvs
from pymc_script import _spread, sample
from scipy.fft import dct
from scipy.special import softmax
from structure_nuts import BATCHES
from varying_books import field_basis
from varying_checks import HORIZON

LOG_RATES, LOG_SHOCKS = np.arange(-8, 8, 0.05), np.arange(-9, 8, 0.2)


class Cells:
    """A case's cells. `labels` has each column's levels, and `index` each cell's place among them.

    credflow's `fit` gives only a time-varying severity's claim_cv, which is an input to the model and not inferred.
    """

    def __init__(self, case, fit):
        self.case, self.frequency = case, case.family == "frequency"
        self.yearly = "year" in case.table.columns and (self.frequency or case.drifting)
        ids = ["scheme"] + ["year"] * self.yearly + ["vehicle"] * case.crossed
        fixed = ["broker"] * case.nested + ["class"] * (case.dispersion == "class")
        table = case.table if self.frequency else case.table.filter(pl.col("claims") > 0)
        measure = "exposure" if self.frequency else "paid"
        cells = table.group_by(ids + fixed).agg(pl.sum("claims", measure)).sort(ids)
        self.labels = {name: np.unique(cells[name].to_numpy()) for name in ids + fixed}
        if case.pairs is not None:
            self.labels["scheme"] = np.union1d(self.labels["scheme"], case.pairs)
        self.index = {name: levels.searchsorted(cells[name].to_numpy()) for name, levels in self.labels.items()}
        self.schemes = len(self.labels["scheme"])
        self.response, volume = (cells[name].to_numpy() for name in ("claims", measure)[:: 1 if self.frequency else -1])
        self.pooled = self.response.sum() / volume.sum()
        self.expected = self.pooled * volume
        if not self.frequency:  # in pooled claims
            self.response, self.expected = self.response / self.pooled, volume
            if case.drifting:
                mean, sd = fit.population_.filter(parameter="claim_cv").select("mean", "sd").row(0)
                variance = np.log1p((sd / mean) ** 2)
                self.claim_cvs = mean * np.exp(np.sqrt(3 * variance) * np.array([-1, 0, 1]) - variance / 2)
            else:
                self.claim_cvs = claim_cvs(table.with_columns(scheme=pl.struct(ids).rank("dense")))

    def of_scheme(self, name):
        return self.index[name][np.unique(self.index["scheme"], return_index=True)[1]]

    def rough(self, index, size, start=1.0):
        """Each level's own log rate and the claims that measure it, linearised near its posterior."""
        response, expected = (np.bincount(index, part, size) for part in (self.response, self.expected))
        rate = (response + 2) / (expected + 2 / start)
        own = np.log(rate) + np.divide(response, expected * rate, out=np.ones(size), where=expected > 0) - 1
        return own, expected * rate if self.frequency else expected, rate

    @cached_property
    def likelihoods(self):
        """Each scheme's, as (schemes, LOG_RATES, LOG_SHOCKS)."""
        shape, total = np.exp(-2 * LOG_SHOCKS), np.zeros((self.schemes, len(LOG_RATES), len(LOG_SHOCKS)))
        for scheme, claims, expected in zip(self.index["scheme"], self.response, self.expected, strict=True):
            odds = expected * np.exp(LOG_RATES)[:, None] / shape
            rising = np.log(shape + np.arange(claims)[:, None]).sum(0)
            total[scheme] += rising + claims * np.log(odds) - (claims + shape) * np.log1p(odds)
        return _weights(total, (1, 2))


def _weights(logs, axis):
    return np.maximum(softmax(logs, axis), 1e-100)  # products that underflow are very slow


def _cut_normal(name, mean, sd, upper):
    return pm.TruncatedNormal(name, mean, sd, lower=0, upper=upper, initval=mean or sd / 2)


def _deviations(name, centring, shape, variance, told, gap, mean):
    """Effects about `mean`, over their prior sd, which the caller gives a density. `centring` changes only NUTS's
    coordinates: "partial" measures each from a rough normal posterior, given data of precision `told` at `gap`."""
    raw, sd = pm.Flat(f"{name}_raw", shape=shape), pt.sqrt(variance)
    if centring == "non-centred":
        return raw
    kept = 1 / (1 + told * variance)
    shift, scale = (-mean / sd, 1 / sd) if centring == "centred" else (kept * told * sd * gap, pt.sqrt(kept))
    pm.Potential(f"{name}_jacobian", pt.broadcast_to(pt.log(scale), raw.shape).sum())
    return shift + scale * raw


def _normal(name, centring, size, variance, told, gap, mean=0.0):
    scores = _deviations(name, centring, size, variance, told, gap, mean)
    pm.Potential(f"{name}_prior", -(scores**2).sum() / 2)
    return pt.sqrt(variance) * scores


def _shocks(cells, centring, claims):
    """Each class's shock_cv, and each scheme's class."""
    shock_cv, dispersion = _spread("shock_cv"), cells.case.dispersion
    if dispersion is None:
        return shock_cv[None], np.zeros(cells.schemes, int)
    kind = np.arange(cells.schemes) if dispersion == "group" else cells.of_scheme("class")
    sd, centre = _cut_normal("dispersion_sd", 0, 0.5, 2), pt.log(shock_cv)
    told = np.bincount(kind, 2 * (np.bincount(cells.index["scheme"]) - 1) * (claims / (claims + 16)) ** 2)
    loose = {"centred": 0 * told, "non-centred": 1 + 0 * told, "partial": 1 / (1 + (told / 8) ** 2)}[centring]
    raw = pm.Normal("shock_raw", (1 - loose) * centre, sd ** (1 - loose))
    return pm.Deterministic("shock", pt.exp(centre + sd**loose * (raw - (1 - loose) * centre))), kind


def _negative_binomial(cells, eta, variance, kind):
    """The log likelihood less its constants, with Γ(n + k) / Γ(k) as a product, which is exact however large k is."""
    claims = cells.response
    steps = np.column_stack([kind.repeat(claims), np.concatenate([np.arange(n) for n in claims])])
    steps, counts = np.unique(steps[steps[:, 1] > 0], axis=0, return_counts=True)
    own = variance[kind] if kind.any() else variance[0]
    by_cell = claims * eta - (claims + 1 / own) * pt.log1p(cells.expected * pt.exp(eta) * own)
    return (counts * pt.log1p(steps[:, 1] * variance[steps[:, 0]])).sum() + by_cell.sum()


def compiled(cells, centring, lean=False):
    """The programs whose draws are mixed, and their shares. `lean` sums the negative binomial by hand."""
    case, scheme, schemes = cells.case, cells.index["scheme"], cells.schemes
    own, claims, rate = cells.rough(scheme, schemes)
    per_cell = claims / np.maximum(np.bincount(scheme, minlength=schemes), 1)
    with pm.Model() as model:
        if not cells.frequency:
            claim_cv = pm.Data("cv", 1.0)
            told = claims / claim_cv**2
        elif cells.yearly:
            shock, kind = _shocks(cells, centring, per_cell)
            told = claims / (1 + per_cell * (shock[kind] if case.dispersion else shock[0]) ** 2)
        else:
            told = pt.as_tensor(claims)
        lasting = below = _spread("between_sd") ** 2
        if case.drifting:  # in a basis of cosines, a path's prior is nearly diagonal
            times = cells.labels["year"]
            cosines, lags = dct(np.eye(len(times)), norm="ortho"), abs(times[:, None] - times).astype(float)
            covariance = lasting + _spread("drift_sd") ** 2 * _cut_normal("persistence", 0.5, 0.3, 0.99) ** lags
            covariance = cosines.T @ covariance @ cosines
            variances = pt.diagonal(covariance)
            below = variances[0] / len(times)
        passed = told / (1 + told * below)

        # The data see only the sum of the level and each factor's average, so NUTS moves that sum.
        overall, averages, contrasts = pm.Flat("overall"), pt.zeros(()), {}
        for name in ["vehicle"] * case.crossed + ["year"] * case.drifting:
            size = len(cells.labels[name])
            sd = _spread("vehicle_sd") if name == "vehicle" else _cut_normal("period_sd", 0, 0.25, 1.5)
            each = told / size if name == "vehicle" else told / (size + told * variances[-1])
            directions, seen = dct(np.eye(size), norm="ortho")[:, 1:], cells.rough(cells.index[name], size)[0]
            contrasts[name] = directions @ _normal(name, centring, size - 1, sd**2, each.sum(), seen @ directions)
            average = sd / np.sqrt(size) * pm.Normal(f"{name}_average")
            pm.Deterministic(name, average + contrasts[name])
            averages += average
        level = pm.Deterministic("level", overall - averages)
        pm.Potential("level_prior", -((level / LEVEL_SD) ** 2) / 2)

        mean, weight = overall + np.zeros(schemes), claims / (1 + claims / 20)
        if case.nested:
            broker = cells.of_scheme("broker")
            gap = np.bincount(broker, weight * own) / np.bincount(broker, weight) - overall
            size = len(cells.labels["broker"])
            together = pt.zeros(size)[broker].inc(passed)
            parent = overall + _normal("broker", centring, size, _spread("broker_sd") ** 2, together, gap, overall)
            mean = parent[broker]
            pm.Deterministic("broker", parent - averages)
        if case.pairs is not None:
            vectors, spectrum = field_basis(cells.labels["scheme"].searchsorted(case.pairs), schemes)
            gap = weight / weight.mean() * (own - np.average(own, weights=weight)) @ vectors
            spectrum = _spread("spatial_sd") ** 2 * spectrum
            mean += vectors @ _normal("spatial", centring, len(gap), spectrum, passed.mean(), gap)
            pm.Deterministic("spatial", mean - averages)

        if case.drifting:
            place, years = scheme * len(times) + cells.index["year"], len(times)
            path, counts, _ = cells.rough(place, schemes * years, rate.repeat(years))
            share = counts.reshape(-1, years) / np.maximum(counts.reshape(-1, years).mean(1, keepdims=True), 1e-9)
            path = own[:, None] + share * (path.reshape(-1, years) - own[:, None])
            centre, sds = (mean[:, None] + contrasts["year"]) @ cosines, pt.sqrt(variances)
            root = pt.linalg.cholesky(covariance / sds / sds[:, None])
            gap = path @ cosines - centre
            scores = _deviations("path", centring, path.shape, variances, told[:, None] / years, gap, centre)
            white = scores @ pt.linalg.solve_triangular(root, np.eye(years), lower=True).T
            pm.Potential("path_prior", -(white**2).sum() / 2 - schemes * pt.log(pt.diagonal(root)).sum())
            eta = pm.Deterministic("path", (centre + sds * scores) @ cosines.T).ravel()[place]
        else:
            log_rate = mean + _normal("scheme", centring, schemes, lasting, told, own - mean, mean)
            pm.Deterministic("scheme", log_rate - averages)
            eta = log_rate[scheme] + (contrasts["vehicle"][cells.index["vehicle"]] if case.crossed else 0)

        if not cells.frequency:
            pm.Potential("paid", -(cells.expected * eta + cells.response * pt.exp(-eta)).sum() / claim_cv**2)
        elif not cells.yearly:
            pm.Poisson("claims", cells.expected * pt.exp(eta), observed=cells.response)
        elif lean:
            pm.Potential("claims", _negative_binomial(cells, eta, shock**2, kind[scheme]))
        else:
            alpha = shock[kind[scheme]] ** -2 if case.dispersion else shock[0] ** -2
            pm.NegativeBinomial("claims", mu=cells.expected * pt.exp(eta), alpha=alpha, observed=cells.response)
    kept = [each.name for each in model.deterministics] + _spreads(model.named_vars)
    program = nutpie.compile_pymc_model(model, var_names=kept)
    return (
        ([program], np.ones(1)) if cells.frequency else ([program.with_data(cv=cv) for cv in cells.claim_cvs], SHARES)
    )


def _spreads(names):
    return [name for name in names if name.endswith(("_sd", "_cv")) or name == "persistence"]


def runs(cells, draws, seed=1):
    """Each program's share, its draws by name with the four chains end to end, and its divergences."""
    programs, shares = compiled(cells, "partial", lean=True)
    for run, (program, share) in enumerate(zip(programs, shares, strict=True)):
        length = BATCHES * round(draws * share / shares.max() / BATCHES)
        trace = sample(program, length, seed=seed + run, tune=400, target_accept=0.9, save_warmup=False, cores=1)
        drawn = {name: np.concatenate(part.values) for name, part in trace.posterior.items()}
        yield share, drawn, int(trace.sample_stats["diverging"].sum())


def figures(cells, found):
    """Each quantity's mean and sd with their standard errors, from `runs`."""
    moments, divergences = 0.0, 0
    for share, drawn, diverged in found:
        batches = []
        for rows in np.split(np.arange(len(drawn["level"])), 4 * BATCHES):
            each = _quantities(cells, {name: part[rows].reshape(len(rows), -1) for name, part in drawn.items()})
            batches.append(np.hstack([np.mean(powers, 1) for _, powers in each.values()]))
        moments, divergences = moments + share * np.array(batches), divergences + diverged
    first, second = moments.swapaxes(0, 1)
    mean = first.mean(0)
    sd = np.sqrt(second.mean(0) - mean**2)
    errors = np.std([first, (second - 2 * mean * first) / (2 * sd)], axis=1, ddof=1) / np.sqrt(len(first))
    names = [(quantity, str(label)) for quantity, (labels, _) in each.items() for label in labels]
    columns = {"mean": mean, "sd": sd, "mean_error": errors[0], "sd_error": errors[1], "divergences": divergences}
    return pl.DataFrame(names, ["quantity", "level"], orient="row").with_columns(**columns)


def _quantities(cells, drawn):
    """Under each name, labels and their first two moments at each draw: (2, draws, labels)."""
    case, labels, found = cells.case, cells.labels, {}

    def lognormal(mean, variance=0.0, unit=cells.pooled):
        return [(unit * np.exp(mean + power * variance / 2)).reshape(len(mean), -1) ** power for power in (1, 2)]

    def pairs(one, other):
        return [f"{first}|{second}" for first, second in product(one, other)]

    lasting, drift, period = (drawn.get(f"{name}_sd", 0.0) ** 2 for name in ("between", "drift", "period"))
    mean, above = drawn["level"], 0.0
    for name in drawn.keys() & {"broker", "spatial"}:
        found[name] = labels.get(name, labels["scheme"]), lognormal(drawn[name] + (lasting + drift) / 2, period)
        mean, above = drawn[name][:, cells.of_scheme(name) if case.nested else ...], drawn[f"{name}_sd"] ** 2
    found["collective"] = ["all"], lognormal(drawn["level"] + (above + lasting + drift) / 2, period)
    if case.drifting:
        times, (lasting, drift, period) = labels["year"], (part[..., None] for part in (lasting, drift, period))
        ahead = np.append(times[-1] + 1 + np.arange(HORIZON), np.inf)
        past, cross = (
            lasting + drift * drawn["persistence"][..., None] ** abs(times[:, None] - t) for t in (times, ahead)
        )
        slopes = np.linalg.solve(past, cross)
        own = drawn["path"].reshape(len(mean), -1, len(times)) - drawn["year"][:, None] - mean[..., None]
        centre, doubt = (
            mean[..., None] + own @ slopes,
            lasting + drift + period - (slopes * cross).sum(1, keepdims=True),
        )
        found["scheme"] = labels["scheme"], lognormal(centre[..., :1], doubt[..., :1])
        found["forecast"] = (
            pairs(labels["scheme"], ahead[:-1].astype(int)),
            lognormal(centre[..., :-1], doubt[..., :-1]),
        )
        # The mean of a far period's θ, whose doubt is that of the lasting level alone.
        noise = drift + period
        found["lasting"] = labels["scheme"], lognormal(centre[..., -1:] + noise / 2, doubt[..., -1:] - noise)
        found["path"] = pairs(labels["scheme"], times), lognormal(drawn["path"])
        found["year"] = times, lognormal(drawn["year"], unit=1.0)
    else:
        found["scheme"] = labels["scheme"], lognormal(drawn["scheme"])
    if case.crossed:
        found["vehicle"] = labels["vehicle"], lognormal(drawn["vehicle"], unit=1.0)
        prices = drawn["scheme"][..., None] + drawn["vehicle"][:, None]
        found["price"] = pairs(labels["scheme"], labels["vehicle"]), lognormal(prices)
    if case.dispersion == "class":
        found["shock"] = labels["class"], [drawn["shock"], drawn["shock"] ** 2]
    if case.dispersion == "group":
        found["scheme"], found["shock"] = ((labels["scheme"], each) for each in _on_a_grid(cells, drawn))
    population = np.hstack([drawn["level"] + np.log(cells.pooled), *(drawn[name] for name in _spreads(drawn))])
    found["population"] = ["level", *_spreads(drawn)], [population, population**2]
    return found


def _on_a_grid(cells, drawn):
    """The two moments of each scheme's θ, and then of its shock_cv, given draws of the population."""
    drawn = {name: part[:: 1 + cells.schemes // 300] for name, part in drawn.items()}  # fewer for a large book
    rates = _weights(-(((LOG_RATES - drawn["level"]) / drawn["between_sd"]) ** 2) / 2, 1).T
    shocks = _weights(-(((LOG_SHOCKS - np.log(drawn["shock_cv"])) / drawn["dispersion_sd"]) ** 2) / 2, 1).T
    for values, weights in (
        (cells.pooled * np.exp(LOG_RATES), cells.likelihoods @ shocks * rates),
        (np.exp(LOG_SHOCKS), cells.likelihoods.mT @ rates * shocks),
    ):
        yield [(values**power @ weights / weights.sum(1)).T for power in (1, 2)]

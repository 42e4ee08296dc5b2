"""Time-varying, dispersed and spatial books for varying.py: simulated without any of credflow's code, or public."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl
import structure_books
from scipy import sparse
from scipy.sparse.csgraph import connected_components, laplacian
from scipy.sparse.linalg import lsqr
from scipy.spatial import Delaunay
from structure_books import TYPICAL

USUAL = {
    "between_sd": 0.3,
    "shock_cv": 0.2,
    "claim_cv": 1.5,
    "drift_sd": 0.3,
    "persistence": 0.7,
    "period_sd": 0.1,
    "dispersion_sd": 0.7,
    "spatial_sd": 0.3,
    "broker_sd": 0.3,
    "vehicle_sd": 0.3,
}
DENSE_AREAS = 1000  # beyond it a field is scaled by its own sd, which is near enough for a timing


@dataclass
class Case:
    """A table of `claims` by `scheme` and perhaps `year`, with `exposure` or `paid`. On a map, a scheme is an area."""

    family: str
    table: pl.DataFrame
    drifting: bool = False
    dispersion: str | None = None  # "group" or "class"
    nested: bool = False  # in `broker`
    crossed: bool = False  # with `vehicle`
    pairs: np.ndarray | None = None  # of ids, where an island is paired with itself
    coordinates: tuple[str, str] | None = None  # given to credflow in place of the pairs
    later: pl.DataFrame | None = None  # the year after the table's last
    truth: dict[str, pl.DataFrame] = field(default_factory=dict)

    @property
    def settings(self):
        return {"dynamics": "ar1" if self.drifting else None} | (
            {"dispersion": self.dispersion} if self.dispersion else {}
        )

    @property
    def roles(self):
        roles = {"group": ["broker"] * self.nested + ["scheme"], "crossed": ["vehicle"] if self.crossed else None}
        roles |= {"claims": "claims", "period": "year" if "year" in self.table.columns else None}
        roles |= {"amount": "paid"} if self.family == "severity" else {"exposure": "exposure"}
        if self.pairs is None:
            return roles
        return roles | ({"coordinates": self.coordinates} if self.coordinates else {"neighbours": self.pairs})

    def one_level(self):
        return Case(self.family, self.table, later=self.later)


def irregular_map(rng, areas, parts=1, islands=0):
    """Towns of small areas in a countryside of large ones, with about six neighbours each."""
    pairs = [np.arange(areas - islands, areas).repeat(2).reshape(-1, 2)]
    for members in np.split(np.arange(areas - islands), (areas - islands) * np.arange(1, parts) // (parts + 1)):
        points, towns = rng.random((len(members), 2)), rng.random((1 + len(members) // 100, 2))
        urban = rng.random(len(members)) < 0.5
        points[urban] = rng.normal(rng.choice(towns, urban.sum()), 0.1 / np.sqrt(len(towns)))
        corners = members[Delaunay(points).simplices]
        pairs += [corners[:, side] for side in ([0, 1], [1, 2], [0, 2])]
    return np.unique(np.sort(np.vstack(pairs)), axis=0)


def gabriel_pairs(points):
    """By brute force: no third point lies in the circle whose diameter joins the two."""
    square = ((points[:, None] - points) ** 2).sum(-1)
    apart = square + np.diag(np.full(len(points), np.inf))
    return np.argwhere(np.triu([(apart[one] + apart).min(1) > square[one] for one in range(len(points))], 1))


def field_basis(pairs, areas):
    """Orthonormal columns and their variances, whose mix is BYM2's scaled field."""
    joined = pairs[pairs[:, 0] != pairs[:, 1]]
    graph = sparse.coo_array((np.ones(len(joined)), joined.T), (areas, areas)).toarray()
    graph, columns, variances = np.maximum(graph, graph.T), [], []
    count, part = connected_components(graph)
    for members in (np.flatnonzero(part == each) for each in range(count)):
        vectors, variance = np.ones((1, 1)), np.ones(1)
        if len(members) > 1:
            values, vectors = np.linalg.eigh(laplacian(graph[np.ix_(members, members)]))
            vectors, variance = vectors[:, 1:], 1 / values[1:]  # the first is the part's average, which is held at 0
            variance /= np.exp(np.log(vectors**2 @ variance).mean())
        columns.append(np.zeros((areas, len(variance))))
        columns[-1][members] = vectors
        variances.append(variance)
    return np.hstack(columns), np.concatenate(variances)


def _field(rng, pairs, areas):
    if areas <= DENSE_AREAS:
        vectors, variances = field_basis(pairs, areas)
        return vectors @ rng.normal(0, np.sqrt(variances))
    each = sparse.eye_array(areas, format="csr")
    smooth = lsqr(each[pairs[:, 0]] - each[pairs[:, 1]], rng.normal(size=len(pairs)))[0]
    return smooth / smooth.std()


def simulate(
    rng,
    family,
    schemes,
    *,
    years=5,
    claims=7.0,
    drifting=False,
    dispersion=None,
    classes=6,
    brokers=0,
    vehicles=0,
    mapped=None,
    gaps=0.0,
    empty=0.0,
    lost_year=None,
    by_claim=True,
    **population,
):
    """`claims` is the median cell's mean. `gaps` is the share of cells left out, and `empty` that of schemes.

    `mapped` has the arguments of `irregular_map`. A severity has a row for each claim, or else for each cell.
    """
    given = USUAL | {"level": np.log(TYPICAL[family])} | population
    each, times, truth = np.arange(schemes), np.arange(years + 1), {}

    def true(quantity, values, *ids):
        labels = pl.concat_str(
            [pl.Series(str(at), part) for at, part in enumerate(ids or [range(len(values))])], separator="|"
        )
        truth[quantity] = pl.select(level=labels, truth=pl.Series(values))

    path, period, below = np.zeros((schemes, years + 1)), np.zeros(years + 1), given["between_sd"] ** 2
    if drifting:
        lags = abs(times[:, None] - times)
        path = given["drift_sd"] * rng.normal(size=path.shape) @ np.linalg.cholesky(given["persistence"] ** lags).T
        period, below = rng.normal(0, given["period_sd"], years + 1), below + given["drift_sd"] ** 2
        true("year", np.exp(period[:-1]))
    mean, pairs, ids = np.full(schemes, given["level"]), None, {"scheme": each}
    if brokers:
        ids["broker"] = np.append(np.arange(brokers), rng.integers(brokers, size=schemes - brokers))
        parent = rng.normal(given["level"], given["broker_sd"], brokers)
        mean = parent[ids["broker"]]
        true("broker", np.exp(parent + below / 2 + period[-1]))
    if mapped is not None:
        pairs = irregular_map(rng, schemes, **mapped)
        mean = mean + given["spatial_sd"] * _field(rng, pairs, schemes)
        true("spatial", np.exp(mean + below / 2 + period[-1]))
    rate = np.exp(rng.normal(mean, given["between_sd"])[:, None] + path + period)
    true("scheme", rate[:, -1])
    if drifting:
        true("path", rate[:, :-1].ravel(), each.repeat(years), np.tile(times[:-1], schemes))
    shock_cv = np.full(schemes, given["shock_cv"])
    if dispersion:
        kind = each if dispersion == "group" else each % classes
        own = given["shock_cv"] * rng.lognormal(0, given["dispersion_sd"], kind.max() + 1)
        shock_cv, ids = own[kind], ids | ({"class": kind} if dispersion == "class" else {})
        true("shock", own)

    scheme, year, vehicle = np.indices((schemes, years + 1, max(vehicles, 1))).reshape(3, -1)
    rate, columns = rate[scheme, year], {name: part[scheme] for name, part in ids.items()} | {"year": year}
    if vehicles:
        multiplier = rng.lognormal(0, given["vehicle_sd"], vehicles)
        rate, columns = rate * multiplier[vehicle], columns | {"vehicle": vehicle}
        true("vehicle", multiplier)
    volume = claims * rng.lognormal(0, 1, schemes)[scheme] * rng.lognormal(0, 0.2, len(scheme))
    seen = (rng.random(len(scheme)) >= gaps) & (rng.random(schemes) >= empty)[scheme] & (year != lost_year)
    cells = pl.DataFrame(columns | {"seen": seen})
    if family == "frequency":
        exposure, shock = volume / TYPICAL[family], shock_cv[scheme] ** 2
        table = cells.with_columns(exposure=exposure, claims=rng.poisson(exposure * rate * rng.gamma(1 / shock, shock)))
    else:
        count, variance = rng.poisson(volume), given["claim_cv"] ** 2
        cell = np.arange(len(count)).repeat(count) if by_claim else np.flatnonzero(count)
        count = np.ones(len(cell), int) if by_claim else count[cell]
        paid = np.maximum(rate[cell] * rng.gamma(count / variance, variance), 1e-100)
        table = cells[cell].with_columns(claims=count, paid=paid)
    table, later = table.filter("seen", pl.col("year") < years).drop("seen"), table.filter(year=years).drop("seen")
    return Case(family, table, drifting, dispersion, bool(brokers), bool(vehicles), pairs, None, later, truth)


STRUCTURES = {
    "time-varying frequency": {"family": "frequency", "drifting": True},
    "time-varying severity": {"family": "severity", "drifting": True},
    "dispersion by group": {"family": "frequency", "dispersion": "group"},
    "dispersion by class": {"family": "frequency", "dispersion": "class"},
    "spatial frequency": {"family": "frequency", "mapped": {}},
    "spatial severity": {"family": "severity", "mapped": {}},
}


def from_prior(rng, structure, level_sd, **changes):
    """20 to 200 schemes, thin or thick, whose population is drawn from the default prior with a stated level."""

    def log_uniform(low, high):
        return np.exp(rng.uniform(np.log(low), np.log(high)))

    def cut_normal(mean, sd, upper):
        while not 0 < (value := rng.normal(mean, sd)) < upper:
            pass
        return value

    while True:
        book = STRUCTURES[structure] | {"schemes": round(log_uniform(20, 200)), "claims": log_uniform(0.3, 30)}
        book |= {"years": int(rng.integers(3, 9)), "gaps": rng.uniform(0, 0.3), "classes": int(rng.integers(3, 13))}
        if "mapped" in book:
            book["mapped"] = {"parts": int(rng.integers(1, 3)), "islands": int(rng.integers(4))}
            book |= {"years": int(rng.integers(1, 4)), "empty": rng.uniform(0, 0.2)}
        book |= {name: cut_normal(0, 0.5, 3) for name in ("between_sd", "shock_cv", "drift_sd", "spatial_sd")}
        book |= {"period_sd": cut_normal(0, 0.25, 1.5), "persistence": cut_normal(0.5, 0.3, 0.99)}
        book |= {"dispersion_sd": cut_normal(0, 0.5, 2), "claim_cv": log_uniform(0.5, 4)}
        if book["years"] == 1:  # the model of a single period is Poisson
            book["shock_cv"] = 1e-4
        case = simulate(rng, **book | changes, level=rng.normal(np.log(TYPICAL[book["family"]]), level_sd))
        # The forecast is of the year after the last that has a row.
        if case.table["claims"].sum() and case.table["year"].max() == book["years"] - 1:
            return case


_DRIFT, _DRIFT_SEVERITY, _GROUP, _CLASS, _MAP, _MAP_SEVERITY = STRUCTURES.values()
_BROKEN = {"mapped": {"parts": 2, "islands": 3}, "empty": 0.1}
SIMULATED = {
    "tiny-drift": _DRIFT | {"schemes": 20, "years": 4, "gaps": 0.15, "lost_year": 1},
    "tiny-dispersion": _GROUP | {"schemes": 20, "years": 4, "claims": 15, "shock_cv": 0.3},
    "tiny-map": _MAP | {"schemes": 24, "years": 2, "mapped": {"parts": 2, "islands": 2}, "empty": 0.15},
    "drift": _DRIFT | {"schemes": 150, "gaps": 0.15},
    "drift-thin": _DRIFT | {"schemes": 150, "claims": 0.25},
    "drift-nested": _DRIFT | {"schemes": 100, "years": 7, "brokers": 12, "gaps": 0.2, "lost_year": 3},
    "drift-severity": _DRIFT_SEVERITY | {"schemes": 100, "claims": 4, "gaps": 0.15},
    "drift-severity-thin": _DRIFT_SEVERITY | {"schemes": 120, "claims": 0.5},
    "dispersion": _GROUP | {"schemes": 150, "claims": 15, "shock_cv": 0.25, "gaps": 0.1},
    "dispersion-thin": _GROUP | {"schemes": 150, "claims": 0.25},
    "dispersion-class": _CLASS | {"schemes": 150, "shock_cv": 0.25, "gaps": 0.1},
    "dispersion-class-thin": _CLASS | {"schemes": 150, "claims": 0.25},
    "map": _MAP | _BROKEN | {"schemes": 150, "years": 3, "between_sd": 0.15},
    "map-thin": _MAP | _BROKEN | {"schemes": 150, "years": 2, "claims": 0.25},
    "map-crossed": _MAP | _BROKEN | {"schemes": 100, "years": 2, "vehicles": 5, "claims": 1.5},
    "map-severity": _MAP_SEVERITY | _BROKEN | {"schemes": 150, "years": 1, "between_sd": 0.15},
    "map-drift": _DRIFT | _BROKEN | {"schemes": 80, "years": 4, "claims": 3, "gaps": 0.1},
}
REAL = {
    "Wisconsin-drift": _DRIFT,
    "Wisconsin-drift-severity": _DRIFT_SEVERITY,
    "Wisconsin-dispersion": _GROUP,
    "Wisconsin-dispersion-class": _CLASS,
    "beMTPL97-map": _MAP,
    "beMTPL97-map-severity": _MAP_SEVERITY,
}


def named(name):
    if name in SIMULATED:
        return simulate(np.random.default_rng([2027, *name.encode()]), **SIMULATED[name])
    family = REAL[name]["family"]
    if name.startswith("Wisconsin"):
        table = structure_books.named("Wisconsin", family).table
        table = table.with_columns(pl.col("EntityType").alias("class"), scheme="PolicyNum", year="Year")
        return Case(table=table, **REAL[name])
    table = pl.read_parquet(Path(os.environ["CREDFLOW_DATA"]) / "beMTPL97.parquet")
    table = table.select("long", "lat", scheme="postcode", claims="nclaims", exposure="expo", paid="amount")
    areas = table.unique("scheme").sort("scheme")
    pairs = areas["scheme"].to_numpy()[gabriel_pairs(areas.select("long", "lat").to_numpy().astype(float))]
    return Case(family, table, pairs=pairs, coordinates=("long", "lat"))

"""A study's results for people: one HTML page, its figures, and text for a terminal."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from unpooled.analyses.covariance import Matrix
from unpooled.analyses.evaluate import Evaluation
from unpooled.analyses.flow import CohortFlow
from unpooled.analyses.histogram import Histograms
from unpooled.analyses.regression import Regression
from unpooled.analyses.stability import PopulationStability
from unpooled.analyses.trained import Trained
from unpooled.protocol.figures import Rounded, Withheld
from unpooled.protocol.studies import Proposal
from unpooled.render import plots
from unpooled.render.document import Alert, Block, Document, Html
from unpooled.render.grid import Grid
from unpooled.render.page import framed as framed
from unpooled.render.result import Drawn, Result

from .plan import FLOW, StudyPlan
from .wording import analysis_words, expectations, parameter_words, table_blocks

MADE_UP = "MADE UP: a rehearsal on dummy data. No figure here describes anyone."


@dataclass(frozen=True)
class Findings:
    plan: StudyPlan
    proposal: Proposal
    results: dict[str, Result]
    failures: dict[str, str]
    data: dict[str, dict[str, str]]
    made_up: bool


def _drawings(result: Result) -> dict[str, str]:
    if isinstance(result, Drawn):
        return result.drawings()
    if isinstance(result, CohortFlow):
        return {"": plots.flow(result.as_grid())}
    return result.drawings()


def figures(result: Result, made_up: bool) -> dict[str, str]:
    """Each as a file of its own."""
    return {
        title: plots.standalone(svg, title, "MADE UP" if made_up else f"Policy: {result.provenance}")
        for title, svg in _drawings(result).items()
    }


def _result_blocks(result: Result) -> Iterator[Block]:
    drawings = _drawings(result)
    if isinstance(result, Matrix) and result.statistic == "correlation":
        yield Html(plots.heat_map(result.as_grid()))
    if not isinstance(result, Histograms) or not drawings:
        yield from result.grids()
    drawn = "".join(plots.figure(title, svg) for title, svg in drawings.items())
    if isinstance(result, Histograms) and drawn:
        yield Html(f'<div class="plots">{drawn}</div>')
        yield "A bar's area is its count."
    elif drawn:
        yield Html(f'<div class="drawing">{drawn}</div>')


def _marks(name: str, result: Result) -> list[Any]:
    grid = result.as_grid()
    cells = [cell for row in grid.rows for cell in row[grid.keys :] if cell not in (None, "")]
    rounded, withheld = (sum(isinstance(cell, kind) for cell in cells) for kind in (Rounded, Withheld))
    waived = ", ".join(result.provenance.waived if result.provenance else ())
    return [name, len(cells) - rounded - withheld, rounded, withheld, waived]


def _methods(found: Findings, release: str) -> Iterator[Block]:
    provenance = next((result.provenance for result in found.results.values()), None)
    yield (
        f"The analyses ran with Unpooled {release} at {', '.join(found.proposal.parties)}. No row left its "
        "party: each computed on its own rows, and only masked sums were pooled. "
        + (
            ""
            if found.made_up
            else "Each party approved the study beforehand. It ran once, on a frozen copy of the data."
        )
    )
    if provenance:
        yield f"The policy was {provenance.policy}. {provenance.rules}"
    yield Grid(
        ["analysis", "exact", "rounded", "withheld", "waived"],
        [_marks(*pair) for pair in found.results.items()],
        "Figures",
    )
    yield "~ marks a rounded figure. Any other is the pooled table's, unless its note says NOT EXACT."
    versions = [
        [party, dataset, version] for party, own in found.data.items() for dataset, version in own.items()
    ]
    yield from [] if found.made_up else [Grid(["party", "dataset", "version"], versions, "Data", keys=2)]
    yield from expectations(found.plan)
    for name in found.plan.tables:
        yield from table_blocks(found.plan, name)


def _model_card(found: Findings, name: str, model: Trained) -> Iterator[Block]:
    plan, analysis, figures = found.plan, found.plan.analyses[name], model.to_dict()
    table = plan.table(analysis.table)
    yield f"Trained on the table {analysis.table}. Its id is {model.scorer.id}."
    used = {*map(str.lower, (table.dataset, *(table.view.tables if table.view else ())))}
    rows = [
        [party, *pair] for party, own in found.data.items() for pair in own.items() if pair[0].lower() in used
    ]
    yield from [] if found.made_up else [Grid(["party", "dataset", "version"], rows, "Data", keys=2)]
    parameters = parameter_words(analysis.request, defaults=True) | figures.get("chosen", {})
    yield Grid(["parameter", "value"], [[key, str(value)] for key, value in parameters.items()], "Parameters")
    for other, result in found.results.items():
        if plan.analyses[other].request.uses_model == name and isinstance(
            result, Evaluation | PopulationStability
        ):
            yield replace(
                result.grids()[0], title=f"{other}, on the table {plan.analyses[other].table}", policy=""
            )
    withheld = [*map(list, figures["withheld"].items())]
    yield Grid(["withheld", "because"], withheld) if withheld else "Nothing of the model is withheld."
    yield from [f"Rounded: {', '.join(figures['rounded'])}."] * bool(figures["rounded"])


def _carded(found: Findings) -> dict[str, Trained]:
    """The models that are made to predict: trees, scorecards, and any that is evaluated."""
    used = {found.plan.analyses[name].request.uses_model for name in found.results}
    return {
        name: result
        for name, result in found.results.items()
        if isinstance(result, Trained)
        and (name in used or not isinstance(result, Regression))
        and result.predicts
    }


def _shown(found: Findings) -> list[str]:
    """Without the flows that nobody asked for and that exclude nobody, unless they are all there is."""
    flows = {name: result for name, result in found.results.items() if isinstance(result, CohortFlow)}
    idle = [
        name
        for name, flow in flows.items()
        if name.startswith(FLOW) and all(step["excluded"] == 0 for step in flow.steps[1:])
    ]
    return [name for name in found.plan.analyses if name not in idle[len(idle) == len(flows) :]]


def html(found: Findings, release: str) -> str:
    heading, proposal = found.plan.heading, found.proposal
    author = f", proposed by {proposal.analyst}" if proposal.analyst else ""
    opening: list[Block] = [heading.purpose, f"Study {proposal.id}{author}."]
    document = Document(
        heading.title + " (made up)" * found.made_up, [Alert(MADE_UP)] * found.made_up + opening
    )
    names = _shown(found)
    for name in sorted(names, key=lambda name: found.plan.analyses[name].request.kind != "flow"):
        title = f"Flow of people: {name.removeprefix(FLOW)}" if name.startswith(FLOW) else name
        blocks: list[Block] = [] if name.startswith(FLOW) else [analysis_words(found.plan, name)]
        if name in found.results:
            blocks += _result_blocks(found.results[name])
        else:
            blocks.append(Alert(f"It failed: {found.failures.get(name)}"))
        document.sections.append((title, blocks))
    for name, model in _carded(found).items():
        document.sections.append((f"Model card: {name}", [*_model_card(found, name, model)]))
    document.sections.append(("Methods", [*_methods(found, release)]))
    return document.html()


def text(found: Findings) -> str:
    opening: list[Block] = [Alert(MADE_UP) if found.made_up else f"Study {found.proposal.id}"]
    document = Document(found.plan.heading.title, opening)
    for name in _shown(found):
        result = found.results.get(name)
        failure = Alert(f"It failed: {found.failures.get(name)}")
        document.sections.append((name, [failure] if result is None else [*result.grids()]))
    return document.text()

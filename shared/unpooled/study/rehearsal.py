"""The faults that a study shows on dummy data, and the part of it that can be tried in spite of them."""

from unpooled.protocol.views import View

from .dummy import Dummy, meets
from .file import Study
from .plan import FLOW, StudyPlan
from .wording import expected_words

_DUMMY = "If the real data is not like that, state the column's levels or range under [columns]"


def unmet(plan: StudyPlan, dummies: dict[str, Dummy]) -> dict[str, str]:
    """The expectations that the datasets' types already tell against."""
    faults, known = {}, {name.casefold() for name in plan.made_columns}
    for dataset, dummy in dummies.items():
        for column, holds in dummy.outline.holds.items():
            known |= {column.casefold(), f"{dataset}.{column}".casefold()}
            if (expected := plan.expectation(dataset, column)) and not meets(holds, expected):
                faults[f"columns.{column}"] = (
                    f"the study expects {expected_words(expected)}, but {dataset} holds {holds}"
                )
    if len(dummies) == len(plan.datasets) and not any(place.startswith("tables") for place in plan.faults):
        faults |= {
            f"columns.{name}": "no dataset or table has this column"
            for name in plan.expected
            if name.casefold() not in known
        }
    return faults


def sound_part(
    study: Study, plan: StudyPlan, parties: tuple[str, ...], dummies: dict[str, Dummy]
) -> Study | None:
    """What can be run in spite of the faults that are known."""
    if not plan.faults:
        return study
    served, document = set(map(str.lower, dummies)), study.document()

    def sound(table: str) -> bool:
        found = plan.table(table)
        return all(name.lower() in served for name in (found.dataset, *(found.view or View()).tables))

    analyses = {
        n: document["analyses"][n]
        for n, a in plan.analyses.items()
        if not n.startswith(FLOW) and all(map(sound, plan.tables_of(a)))
    }
    tables = {name: document["tables"][name] for name in plan.tables}
    return Study("?", "?", parties).with_sections(tables=tables, analyses=analyses) if analyses else None


def explained(failure: str, dummies: dict[str, Dummy]) -> str:
    """The dummy data lacks a column that has a fault, and only guesses at what the overview withholds."""
    for dummy in dummies.values():
        for column, why in dummy.outline.faults.items():
            if f"no column {column!r}" in failure or f'"{column}" not found' in failure:
                return why
    of_values = any(
        words in failure
        for words in ("no row", "constant", "same in every", "classes", "has a value", "perfectly")
    )
    return f"{failure}. {_DUMMY}" if of_values else failure

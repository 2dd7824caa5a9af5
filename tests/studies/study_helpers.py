"""Made-up patients, and a study's way through a cluster."""

import numpy as np
import pandas as pd

from unpooled import Study
from unpooled_worker.disclosure.state import PartyState
from unpooled_worker.service.decisions import decide
from unpooled_worker.studies.store import StudyStore


def patients(rows=900, seed=0):
    chance = np.random.default_rng(seed)
    table = pd.DataFrame({"id": np.arange(rows) + 1000, "age": chance.integers(20, 90, rows)})
    table["arm"] = chance.choice(["drug", "placebo"], rows)
    table["x"] = chance.normal(size=rows)
    table["income"] = 50 + 5 * table.x + chance.normal(0, 10, rows)
    table["died"] = (chance.random(rows) < 0.2 + 0.1 * (table.arm == "placebo")).astype(int)
    return table


def spread(table, parties=3):
    return [table[table.id % parties == rank] for rank in range(parties)]


def simple(title="A study", parties=None):
    return Study(title, "A test", parties).analysis("fit", "glm", "data", outcome="income", predictors=["x"])


def kept(running, rank, id):
    settings = running.settings[rank]
    return StudyStore(PartyState(settings.audit_path, settings.party)).get(id)


def answer(running, id, state="approved", ranks=None, **terms):
    for rank in range(len(running.settings)) if ranks is None else ranks:
        settings = running.settings[rank]
        decide(settings.audit_path, settings.party, kept(running, rank, id), state, **terms)


async def approved(running, study, ranks=None):
    id = (await running.federation.studies.propose(study)).id
    answer(running, id, ranks=ranks)
    return id


async def results_of(running, study, ranks=None):
    await approved(running, study, ranks)
    return await running.federation.studies.run(study)

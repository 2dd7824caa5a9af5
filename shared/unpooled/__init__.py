"""Pooled answers from unpooled data."""

from unpooled.protocol.errors import (
    AccessError,
    ApprovalError,
    CollinearityError,
    ConvergenceError,
    DataError,
    DeadlineError,
    LimitError,
    LinkError,
    MembershipError,
    MismatchError,
    PeerError,
    PolicyError,
    SeparationError,
    SettingsError,
    StorageError,
    StudyError,
    UnpooledError,
    UsageError,
)
lazy import unpooled.sync as sync
lazy from unpooled.analyses.balance import GroupBalance
lazy from unpooled.analyses.covariance import Matrix
lazy from unpooled.analyses.crosstab import CrossTable
lazy from unpooled.analyses.describe import Description
lazy from unpooled.analyses.flow import CohortFlow
lazy from unpooled.analyses.groups import Groups
lazy from unpooled.analyses.histogram import Histograms
lazy from unpooled.analyses.regression import Regression
lazy from unpooled.analyses.report import Report
lazy from unpooled.analyses.table1 import Table1
lazy from unpooled.analyses.trees import BoostedTrees
lazy from unpooled.analyses.values import Values
lazy from unpooled.client.communicator import Communicator, communicator
lazy from unpooled.client.dataset import Dataset
lazy from unpooled.client.federation import Federation, connect
lazy from unpooled.client.local import local
lazy from unpooled.protocol.terms import PARTY, Bins, Event, Range
lazy from unpooled.scoring.files import load_model
lazy from unpooled.study.file import Study
lazy from unpooled.study.results import StudyResults

__all__ = [
    "PARTY",
    "AccessError",
    "ApprovalError",
    "Bins",
    "BoostedTrees",
    "CohortFlow",
    "CollinearityError",
    "Communicator",
    "ConvergenceError",
    "CrossTable",
    "DataError",
    "Dataset",
    "DeadlineError",
    "Description",
    "Event",
    "Federation",
    "GroupBalance",
    "Groups",
    "Histograms",
    "LimitError",
    "LinkError",
    "Matrix",
    "MembershipError",
    "MismatchError",
    "PeerError",
    "PolicyError",
    "Range",
    "Regression",
    "Report",
    "SeparationError",
    "SettingsError",
    "StorageError",
    "Study",
    "StudyError",
    "StudyResults",
    "Table1",
    "UnpooledError",
    "UsageError",
    "Values",
    "communicator",
    "connect",
    "load_model",
    "local",
    "sync",
]

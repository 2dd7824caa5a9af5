"""The heads of the tracker's frames."""

from functools import cache
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

PROTOCOL = 2
MAX_RANKS = 1024
CHUNK_BYTES = 1 << 18
MAX_PAYLOAD_BYTES = 1 << 36

Name = Annotated[str, Field(pattern=r"^\w[\w .@+-]{0,63}$")]
Rank = Annotated[int, Field(ge=0, lt=MAX_RANKS)]
Seconds = Annotated[float, Field(gt=0, le=30 * 86400)]
Size = Annotated[int, Field(ge=0, le=MAX_PAYLOAD_BYTES)]
Names = Annotated[tuple[Name, ...], Field(min_length=1, max_length=MAX_RANKS)]
Method = Literal["allreduce", "allgather", "allgather_equal", "broadcast", "barrier", "refusal"]
Operation = Literal["sum", "min", "max", "and", "or", "xor", "compensated"]


class Model(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        defer_build=True,
        cache_strings="keys",  # nonces and keys never repeat
        ser_json_inf_nan="constants",
        ser_json_bytes="base64",
        val_json_bytes="base64",
    )


class Join(Model):
    kind: Literal["join"] = "join"
    protocol: int = PROTOCOL
    task_id: str = Field("", max_length=200)
    rank: Rank | None = None
    world_size: int | None = None
    timeout: Seconds | None = None


class Hello(Model):
    kind: Literal["hello"] = "hello"
    protocol: int = PROTOCOL
    version: str = Field(max_length=50)
    party: Name | None = None
    rank: Rank | None = None
    last_rank: Rank | None = None  # one that a tracker assigned; a restarted tracker has forgotten it
    world_size: int | None = None
    datasets: list[Name] = Field(max_length=1000)


class Welcome(Model):
    kind: Literal["welcome"] = "welcome"
    rank: int
    world_size: int
    patience: float  # the longest that the tracker leaves a round open
    party: Name | None = None
    near: bool = False  # the run's rounds take longer chunks


class Call(Model):
    """One rank's side of a round. A payload without a dtype is plain bytes."""

    kind: Literal["call"] = "call"
    sequence: int
    method: Method
    size: Size = 0
    dtype: str | None = Field(None, pattern=r"^[<|][biufcmMSU]\d{1,6}(\[\w{1,9}\])?$")
    shape: tuple[Size, ...] | None = Field(None, max_length=64)
    op: Operation | None = None
    root: int | None = None  # a broadcast's sender, or the only receiver of an allreduce
    reason: str | None = Field(None, max_length=500)  # why the rank refused its own call


class Calls(Model):
    """Comes with the first chunk of a gather or broadcast, and says what follows."""

    kind: Literal["calls"] = "calls"
    calls: list[Call]


class Signed(Model):
    """JSON text, with its author's certificate and signature where there is TLS."""

    text: str
    certificate: bytes | None = None
    signature: bytes | None = None


class Ask(Model):
    kind: Literal["ask"] = "ask"
    protocol: int = PROTOCOL
    request: Signed
    timeout: Seconds | None = None
    parties: Names | None = None  # all the members, unless given
    # For one party that may be away. The request then waits for it under this subject, unless that is "".
    subject: str | None = Field(None, max_length=64)


class Order(Model):
    kind: Literal["order"] = "order"
    id: Name
    request: Signed
    rank: Rank = 0  # among the parties of this request
    world_size: int = 1
    whole: bool = True  # they are all the members
    near: bool = False  # as in Welcome


class Progress(Model):
    kind: Literal["progress"] = "progress"
    text: str = Field(max_length=500)
    fraction: float | None = None


class Part(Model):
    """A worker has passed its gate; `size` bytes follow."""

    kind: Literal["part"] = "part"
    size: Size


class Failure(Model):
    kind: Literal["failure"] = "failure"
    error: str
    message: str


class Answer(Model):
    kind: Literal["answer"] = "answer"
    id: str
    parties: list[str]
    sizes: list[Size]
    rounds: int
    bytes_by_party: list[int]


class AskStatus(Model):
    kind: Literal["ask_status"] = "ask_status"
    wait: bool = False  # for every party to be there
    parties: Names | None = None  # or for these
    timeout: Seconds | None = None


class PartyStatus(Model):
    rank: int
    name: str | None
    connected: bool
    version: str | None = None
    datasets: list[str] = Field(default_factory=list)
    round_trip_ms: float | None = None


class Status(Model):
    kind: Literal["status"] = "status"
    protocol: int = PROTOCOL
    version: str
    world_size: int
    parties: list[PartyStatus]


Head = (
    Join
    | Hello
    | Welcome
    | Call
    | Calls
    | Ask
    | Order
    | Progress
    | Part
    | Failure
    | Answer
    | AskStatus
    | Status
)


@cache
def heads() -> TypeAdapter[Head]:
    return TypeAdapter(Annotated[Head, Field(discriminator="kind")])

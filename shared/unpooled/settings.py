"""Settings come from FEDERATED_* variables; a keyword or flag of the same name wins."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, FilePath, ValidationError, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from unpooled.protocol.errors import SettingsError
from unpooled.protocol.messages import MAX_RANKS, Rank, Seconds

ABSENT_SECONDS = 60.0
BUSY_SECONDS = 1800.0
REQUEST_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, ABSENT_SECONDS, 180, 600, BUSY_SECONDS)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"


def parse_address(text: object) -> Address:
    found = re.fullmatch(
        r"(?:\[([0-9a-fA-F:.]+)\]|((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?)):(\d{1,5})", str(text)[:300], re.A
    )
    if not found or int(found[3]) > 65535:
        raise ValueError(f"expected host:port or [v6]:port, not {text!r}")
    return Address(found[1] or found[2], int(found[3]))


HostPort = Annotated[Address, NoDecode, BeforeValidator(parse_address)]
WorldSize = Annotated[int, Field(ge=1, le=MAX_RANKS)]


class Settings(BaseSettings):
    """What both ends of a connection need."""

    model_config = SettingsConfigDict(
        env_prefix="FEDERATED_", env_ignore_empty=True, frozen=True, defer_build=True
    )
    own_key: ClassVar[str]

    server_address: HostPort = Field(description="host:port where the tracker listens.")
    server_cert_path: FilePath | None = Field(
        None, description="The tracker's certificate; at a client, the trust root."
    )
    client_cert_path: FilePath | None = Field(
        None, description="A client's certificate; at the tracker, the trust root."
    )
    crl_path: Path | None = Field(None, description="The authority's list of revoked certificates.")
    allow_plaintext: bool = Field(False, description="Allow connections without TLS beyond loopback.")
    # With no description it gets no flag, which other users could read in the list of processes.
    token: str | None = Field(None, pattern=r"^[!-~]{16,200}$", repr=False)
    timeout: Seconds | None = Field(
        None, description="Seconds to wait; unless set, 60 for an absent party and 1800 for a live one."
    )
    ping_timeout: Seconds = Field(8, description="Seconds of silence after which a link counts as dead.")

    @classmethod
    def load(cls, **given: Any) -> Self:
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            faults = [
                "".join(f"FEDERATED_{name}: ".upper() for name in fault["loc"][:1])
                + _WORDING.get(fault["type"], fault["msg"].removeprefix("Value error, "))
                for fault in error.errors()
            ]
            raise SettingsError("; ".join(faults)) from None

    @property
    def uses_tls(self) -> bool:
        return self.server_cert_path is not None

    @model_validator(mode="after")
    def _check_security(self) -> Self:
        names = ["server_cert_path", self.own_key, "client_cert_path"]
        unset = [f"FEDERATED_{name.upper()}" for name in names if getattr(self, name) is None]
        if 0 < len(unset) < len(names) or (unset and self.crl_path):
            raise ValueError(f"TLS is only partly set up: set {' and '.join(unset)} too")
        if unset and not self.server_address.is_loopback and not self.allow_plaintext:
            raise ValueError(
                f"{self.server_address} is not a loopback address, so it needs TLS: set {', '.join(unset)}, "
                "or FEDERATED_ALLOW_PLAINTEXT=true on a network that you trust"
            )
        return self


_WORDING = {"missing": "is not set", "extra_forbidden": "is not a setting here"}


class ClientSettings(Settings):
    own_key = "client_key_path"

    client_key_path: FilePath | None = Field(None, description="A client's private key.")
    retry: Annotated[int, Field(ge=0)] | None = Field(
        None, description="Connection attempts; unless set, as many as fit the timeout."
    )
    proxy: str | None = Field(None, description="An HTTP proxy's URL, or 'none'; unless set, HTTPS_PROXY.")

    @model_validator(mode="after")
    def _check_port(self) -> Self:
        if not self.server_address.port:
            raise ValueError("FEDERATED_SERVER_ADDRESS: port 0 cannot be dialled")
        return self


class RankSettings(ClientSettings):
    world_size: WorldSize | None = Field(None, description="The number of parties; the tracker must agree.")
    rank: Rank | None = Field(None, description="This party's rank; unless set, the tracker assigns one.")

    @model_validator(mode="after")
    def _check_rank(self) -> Self:
        if self.rank is not None and self.world_size is not None and self.rank >= self.world_size:
            raise ValueError(f"FEDERATED_RANK: {self.rank} is outside a world size of {self.world_size}")
        return self


class CommunicatorSettings(RankSettings):
    task_id: str = Field("", max_length=200, description="Keeps concurrent runs on one tracker apart.")


class ServiceSettings(BaseSettings):
    model_config = Settings.model_config

    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="What to log.")
    metrics_address: HostPort | None = Field(None, description="host:port to serve Prometheus metrics on.")

"""The standard gRPC health service."""

import asyncio

from grpclib.const import Status
from grpclib.exceptions import GRPCError

from unpooled.transport import fields
from unpooled.transport.http2 import Method, Pipe

CHECK = "/grpc.health.v1.Health/Check"
SERVING, _NOT_SERVING, _SERVICE_UNKNOWN = 1, 2, 3
_SERVICES = (b"", b"unpooled.Tracker", b"xgboost.collective.federated.Federated")


def methods(stopping: asyncio.Event) -> dict[str, Method]:
    async def state(pipe: Pipe) -> int:
        _, found = fields.parse(await pipe.receive(1024) or memoryview(b""))
        if bytes(found.get(1, b"")) not in _SERVICES:
            return _SERVICE_UNKNOWN
        return _NOT_SERVING if stopping.is_set() else SERVING

    async def check(pipe: Pipe) -> None:
        if (now := await state(pipe)) == _SERVICE_UNKNOWN:
            raise GRPCError(Status.NOT_FOUND)
        await pipe.send(fields.number(1, now))

    async def watch(pipe: Pipe) -> None:
        await pipe.send(fields.number(1, now := await state(pipe)))
        await stopping.wait()
        if now == SERVING:
            await pipe.send(fields.number(1, _NOT_SERVING))

    return {CHECK: check, "/grpc.health.v1.Health/Watch": watch}

"""XGBoost's protocol and the health service, with grpcio as the client."""

import asyncio
import functools
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import grpc
import numpy as np
import pytest
from collective_helpers import ROOT, cuttable, dialled, each, failures, served, settled
from google.protobuf import descriptor_pb2, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_tools import protoc

from unpooled import DeadlineError, LimitError, UsageError
from unpooled_tracker import xgboost

SERVICE = "xgboost.collective.federated"
DTYPES = ["f2", "f4", "f8", "g", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
UFUNCS = [np.maximum, np.minimum, np.add, np.bitwise_and, np.bitwise_or, np.bitwise_xor]
SUM = {"data_type": 7, "reduce_operation": 2}
ONE = np.int64(1).tobytes()


@functools.cache
def messages():
    with tempfile.TemporaryDirectory() as folder:
        source = ROOT / "services/tracker/unpooled_tracker"
        assert not protoc.main(["protoc", f"-I{source}", f"-o{folder}/set", "xgboost.proto"])
        return message_factory.GetMessages(
            descriptor_pb2.FileDescriptorSet.FromString(Path(folder, "set").read_bytes()).file
        )


def request(method, **fields):
    kind = {"Allreduce": "Reduce", "Broadcast": "Broadcast"}.get(method, "Gather")
    return messages()[f"{SERVICE}.{kind}Request"](**fields).SerializeToString()


def channel(settings):
    options = {"use_local_subchannel_pool": 1, "enable_http_proxy": 0, "max_receive_message_length": -1}
    options = [(f"grpc.{name}", value) for name, value in options.items()]
    if "server_cert_path" not in settings:
        return grpc.aio.insecure_channel(settings["server_address"], options)
    pems = [
        Path(settings[f"{name}_path"]).read_bytes() for name in ("server_cert", "client_key", "client_cert")
    ]
    return grpc.aio.secure_channel(settings["server_address"], grpc.ssl_channel_credentials(*pems), options)


class Client:
    def __init__(self, channel, rank):
        self.channel, self.rank, self.sequence = channel, rank, 0

    async def call(self, method="Allreduce", buffer=ONE, **fields):
        fields = (SUM if method == "Allreduce" else {}) | {"sequence_number": self.sequence} | fields
        self.sequence += 1
        stub = self.channel.unary_unary(f"/{SERVICE}.Federated/{method}")
        reply = await stub(request(method, rank=self.rank, send_buffer=buffer, **fields))
        return messages()[f"{SERVICE}.Reply"].FromString(reply).receive_buffer


@asynccontextmanager
async def connected(settings, ranks=range(3)):
    async with AsyncExitStack() as stack:
        yield [Client(await stack.enter_async_context(channel(settings)), rank) for rank in ranks]


async def check_round(clients):
    assert await each(clients, Client.call) == [np.int64(len(clients)).tobytes()] * len(clients)


async def refused(calls, *words):
    await failures(calls, grpc.aio.AioRpcError, *words)


async def opened(line, method="Allreduce"):
    return await line.connection.open(f"/{SERVICE}.Federated/{method}", "localhost")


@pytest.mark.parametrize("tls", [False, True])
async def test_every_type_and_operation(tls):
    random = np.random.default_rng(0)
    async with served(tls=tls) as settings, connected(settings) as clients:
        for code, dtype in enumerate(DTYPES):
            for op, ufunc in enumerate(UFUNCS[: 3 if code < 4 else 6]):
                for size in (0, 1001):
                    parts = (
                        (random.normal(size=(3, size)) * 500).astype("f8" if code < 4 else "i8").astype(dtype)
                    )
                    terms = {"data_type": code, "reduce_operation": op}
                    calls = [client.call(buffer=parts[client.rank].tobytes(), **terms) for client in clients]
                    for reply in await asyncio.gather(*calls):
                        np.testing.assert_array_equal(
                            np.frombuffer(reply, dtype), functools.reduce(ufunc, parts)
                        )


@pytest.mark.parametrize("size", [0, 3, 6_000_000])
async def test_every_method(size):
    parts = [np.random.default_rng(rank).bytes(size) for rank in range(3)]
    uneven = [parts[0], b"", b"tail"]
    async with served() as settings, connected(settings) as clients:
        assert await each(clients, lambda c: c.call("Allgather", parts[c.rank])) == [b"".join(parts)] * 3
        assert await each(clients, lambda c: c.call("AllgatherV", uneven[c.rank])) == [b"".join(uneven)] * 3
        for root in (0, 2):
            calls = [c.call("Broadcast", parts[root] if c.rank == root else b"", root=root) for c in clients]
            assert await asyncio.gather(*calls) == [parts[root]] * 3
        total = np.sum([np.frombuffer(part, "u1") for part in parts], 0, "u1").tobytes()
        assert await each(clients, lambda c: c.call(buffer=parts[c.rank], data_type=8)) == [total] * 3


@pytest.mark.parametrize("rounds_before", [0, 2])
@pytest.mark.parametrize(
    ("usual", "odd", "words"),
    [
        ({}, {"method": "Allgather"}, "method"),
        ({}, {"data_type": 2}, "dtype"),
        ({}, {"reduce_operation": 0}, "operation"),
        ({}, {"buffer": ONE * 2}, "size"),
        ({"method": "Allgather"}, {"buffer": b""}, "size"),
        ({"method": "Broadcast"}, {"root": 1}, "root"),
        ({"method": "Broadcast"}, {"root": -1}, "root -1 is outside"),
        ({}, {"data_type": 2, "reduce_operation": 3}, "bitwise"),
        ({}, {"data_type": 12}, "data type 12"),
        ({}, {"buffer": b"odd"}, "whole number"),
        ({}, {"buffer": bytes(1 << 21)}, "FEDERATED_BUFFER_LIMIT"),
    ],
)
async def test_a_bad_call_fails_every_rank_and_spares_the_next_run(usual, odd, words, rounds_before):
    async with served(buffer_limit="1MB") as settings, connected(settings) as clients:
        for _ in range(rounds_before):
            await check_round(clients)
        await refused([c.call(**usual | (odd if c.rank == 1 else {})) for c in clients], "rank 1", words)
        await check_round([Client(client.channel, client.rank) for client in clients])


@pytest.mark.parametrize("sequence", [0, 1, 7])
async def test_a_wrong_sequence_number(sequence):
    async with served() as settings, connected(settings) as clients:
        for _ in range(2):
            await check_round(clients)
        clients[1].sequence = sequence
        await refused(map(Client.call, clients), "rank 1", f"sequence number {sequence}")


async def test_ranks_that_are_repeated_or_outside_the_world():
    async with served() as settings, connected(settings, [0, 1, 1, 3, -1]) as clients:
        await refused(map(Client.call, clients[:3]), "rank 1 is repeated")
        await refused(map(Client.call, clients[3:]), "outside the tracker's world size of 3")
        await refused([Client(clients[0].channel, 2).call(sequence_number=4)], "rank 2", "in no run")


async def test_run_after_run_on_old_and_new_connections():
    async with served() as settings:
        for rounds in (1, 3, 1):
            async with connected(settings) as clients:
                for shared in (False, False, True):
                    run = [Client(clients[0 if shared else rank].channel, rank) for rank in range(3)]
                    for _ in range(rounds):
                        await check_round(run)


async def test_a_rank_that_leaves():
    async with served() as settings, connected(settings) as clients:
        await check_round(clients)
        await clients[2].channel.close()
        await refused(map(Client.call, clients[:2]), "rank 2 left or was lost")


async def test_a_rank_may_replace_its_connection_between_calls():
    async with served(1) as settings, dialled(settings) as witness:
        for sequence in range(3):
            async with dialled(settings) as line:
                await (pipe := await opened(line)).send(request("Allreduce", sequence_number=sequence))
                assert await pipe.receive(100) is not None, pipe.error()
            await settled(witness.connection)


async def test_a_dead_runs_buffer_does_not_enter_the_next():
    async with served() as settings, connected(settings) as clients, dialled(settings) as witness:
        async with dialled(settings) as line:
            await (await opened(line)).send(request("Allreduce", send_buffer=b"leftover", **SUM))
            await settled(line.connection)
        await settled(witness.connection)
        await check_round(clients[::-1])


async def test_ranks_that_stall_or_never_come():
    async with served(timeout=2) as settings, connected(settings) as clients:
        await asyncio.gather(*(client.channel.channel_ready() for client in clients))
        await refused([Client(clients[0].channel, 0).call()], "rank 1, rank 2 never joined")
        await check_round(clients)
        await refused(map(Client.call, clients[:2]), "rank 2 stalled", "DEADLINE_EXCEEDED")


async def test_a_rank_that_is_cut_off(monkeypatch):
    monkeypatch.setattr(xgboost, "LEAST_PING_TIMEOUT", 2)
    async with (
        served(ping_timeout=2) as settings,
        cuttable(settings) as (relayed, cut),
        connected(settings, [0, 1]) as near,
        connected(relayed, [2]) as far,
    ):
        await check_round(near + far)
        cut.set()
        await refused(map(Client.call, near), "rank 2", "no answer to pings")


async def test_a_message_is_judged_by_its_stated_size():
    async with served(1, timeout=1) as settings, dialled(settings) as line:
        for size, kind, words in [(2**31, LimitError, "2 GiB"), (2**30, DeadlineError, "sent nothing")]:
            pipe = await opened(line)
            line.connection.h2.send_data(pipe.id, b"\0" + size.to_bytes(4) + bytes(24))
            line.connection.connection.flush()
            await pipe.broken
            assert isinstance(pipe.error(), kind) and words in str(pipe.error())
        await (pipe := await opened(line)).send(b"\x1a\x7f cut short")
        await pipe.broken
        assert isinstance(pipe.error(), UsageError)


async def test_health():
    async with AsyncExitStack() as stack:
        async with served() as settings:
            stub = health_pb2_grpc.HealthStub(await stack.enter_async_context(channel(settings)))
            for name in ("", "unpooled.Tracker", f"{SERVICE}.Federated"):
                reply = await stub.Check(health_pb2.HealthCheckRequest(service=name))
                assert reply.status == reply.SERVING
            await refused([stub.Check(health_pb2.HealthCheckRequest(service="other"))], "NOT_FOUND")
            watch = stub.Watch(health_pb2.HealthCheckRequest())
            assert (await watch.read()).status == reply.SERVING
        assert (await watch.read()).status == reply.NOT_SERVING

"""Each point where the transport reaches into grpclib, h2 or ssl. Run these when raising their bounds."""

import asyncio
import itertools
from collections import deque
from contextlib import asynccontextmanager

import pytest
from collective_helpers import dialled, failures, settled
from google.protobuf.wrappers_pb2 import BytesValue, UInt64Value
from hyperframe.frame import DataFrame, Frame
from hypothesis import given
from hypothesis import strategies as st

from unpooled import DeadlineError, LimitError, LinkError, UsageError
from unpooled.transport import fields, frames
from unpooled.transport.http2 import CLIENT_STREAM_WINDOW, CONNECTION_WINDOW, STREAM_WINDOW, Server

SIZES = st.sampled_from([0, 1, 9, 4087, 40_000, (80 << 10) - 9, 300_000])


async def echo(pipe):
    while (message := await pipe.receive(8 << 20)) is not None:
        await pipe.send(message)


async def refuse(pipe):
    raise UsageError("no: thank you, 100%")


async def ignore(pipe):
    await pipe.broken


@asynccontextmanager
async def connection():
    """Both ends of one connection."""
    server = Server({f"/{method.__name__}": method for method in (echo, refuse, ignore)}, 8)
    await server.start("127.0.0.1", 0)
    try:
        async with dialled({"server_address": f"127.0.0.1:{server.port}"}) as line:
            await settled(line.connection)
            yield line.connection, next(iter(server.connections))
    finally:
        server.close()
        await server.wait_closed()


async def check_echo(near, message):
    pipe = await near.open("/echo", "localhost")
    await pipe.send(message)
    assert await pipe.receive(len(message)) == message
    pipe.close()


@given(st.lists(SIZES, max_size=6), st.lists(st.sampled_from([5, 9, 1000, 1 << 20]), max_size=5))
def test_frames_survive_any_cut(sizes, cuts):
    sent = [DataFrame(n + 1, bytes([n]) * size).serialize() for n, size in enumerate(sizes)]
    splitter = frames.Splitter(b"preface", (received := []).append)
    rest, cuts = memoryview(b"preface" + b"".join(sent)), itertools.cycle([*cuts, 70_000])
    while rest:
        count = min(next(cuts), len(rest), len(splitter.space()))
        splitter.space()[:count], rest = rest[:count], rest[count:]
        splitter.filled(count)
    assert list(map(bytes, received)) == sent


@given(st.lists(SIZES), st.floats(0, 1))
def test_data_frames_are_what_hyperframe_reads(sizes, share):
    parts = deque(bytes([n]) * size for n, size in enumerate(sizes))
    whole = b"".join(parts)
    size = int(share * min(len(whole), frames.FRAME_BYTES))
    raw = b"".join(frames.data_frame(7, parts, size))
    frame, length = Frame.parse_frame_header(memoryview(raw[:9]))
    assert (type(frame), frame.stream_id, length, len(raw)) == (DataFrame, 7, size, 9 + size)
    assert raw[9:] + b"".join(parts) == whole


@given(st.integers(1, 2**64 - 1), st.binary(min_size=1, max_size=300))
def test_fields_are_what_protobuf_writes(number, data):
    for message, ours, parsed in [
        (UInt64Value(value=number), fields.number(1, number), ({1: number}, {})),
        (BytesValue(value=data), fields.prefix(1, len(data)) + data, ({}, {1: data})),
    ]:
        assert message.SerializeToString() == ours
        assert fields.parse(memoryview(ours)) == parsed
        with pytest.raises(UsageError):
            fields.parse(memoryview(ours[:-1]))


async def test_both_ends_agree_on_large_frames_and_wide_windows():
    async with connection() as ends:
        for end, window in zip(ends, (STREAM_WINDOW, CLIENT_STREAM_WINDOW), strict=True):
            assert end.h2.max_outbound_frame_size == frames.FRAME_BYTES
            assert end.h2.remote_settings.initial_window_size == window
            assert end.h2.outbound_flow_control_window == CONNECTION_WINDOW
        for _ in range(CONNECTION_WINDOW // (7 << 20) + 2):
            await check_echo(ends[0], bytes(7 << 20))


async def test_padded_frames_take_the_long_way():
    async with connection() as (near, _):
        pipe = await near.open("/echo", "localhost")
        near.h2.send_data(pipe.id, b"\0\0\0\0\4pa", pad_length=20)
        near.h2.send_data(pipe.id, b"ds", end_stream=True)
        near.connection.flush()
        assert [await pipe.receive(9), await pipe.receive(9)] == [b"pads", None]


async def test_errors_keep_their_kind_and_words():
    async with connection() as (near, _):
        pipes = [await near.open(path, "localhost") for path in ("/refuse", "/echo", "/ignore")]
        await failures([pipes[1].send(bytes(9 << 20))], LimitError, "past the limit")
        await failures([pipes[0].read(1)], UsageError, "no: thank you, 100%")
        await failures([pipes[2].receive(1, patience=0.01)], DeadlineError)
        near.abort()
        await failures([pipes[2].receive(1), pipes[2].send(b""), near.open("/echo", "localhost")], LinkError)


@pytest.mark.parametrize("path", ["/ignore", "/refuse", "/unknown"])
async def test_calls_reset_before_or_after_their_handler_starts_return_their_window(path):
    async with connection() as (near, far):
        for turn in range(1200):
            pipe = await near.open(path, "localhost")
            await pipe.send(bytes(150_000))  # together more than the connection's window
            if turn % 50 == 0:
                await settled(near)
            pipe.close()
        await settled(near)
        assert not far.processor.streams and not near.processor.streams
        assert len(far.h2.streams) < 100 and len(far.h2._closed_streams) <= 1024
        await check_echo(near, b"still here")


async def test_a_stalled_call_does_not_starve_the_others():
    async with connection() as (near, _):
        stalled = asyncio.create_task((await near.open("/ignore", "localhost")).send(bytes(9 << 20)))
        await check_echo(near, bytes(6 << 20))
        assert not stalled.done()
        stalled.cancel()


@pytest.mark.parametrize("junk", [b"\xff" * 9, frames.HEADER.pack(4 << 8, 0, 0) + bytes(4)])
async def test_junk_ends_the_connection(junk):
    async with connection() as (near, far):
        near.transport.write(junk)
        await asyncio.wait_for(asyncio.gather(near.lost, far.lost), 10)

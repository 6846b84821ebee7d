"""`doorway.py PATH PORT` joins a Unix socket to a port, so a test can call into a namespace."""

import asyncio
import contextlib
import sys


async def pour(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)


async def join(outer_reader, outer_writer):
    with contextlib.closing(outer_writer), contextlib.suppress(OSError):
        reader, writer = await asyncio.open_connection("127.0.0.1", int(sys.argv[2]))
        await asyncio.gather(pour(outer_reader, writer), pour(reader, outer_writer))


async def main():
    server = await asyncio.start_unix_server(join, sys.argv[1])
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())

"""Export the zoo, unless it is cached, and print what batches and pads."""

import asyncio
import logging

from tests.zoo import store
from tests.zoo.catalogue import ENTRIES, UNLISTED
from tests.zoo.table import table
from tests.zoo.trial import try_out


async def main():
    print(table({entry: await try_out(entry) for entry in ENTRIES}))


# The table has what the warnings say.
logging.getLogger("aionn").setLevel(logging.ERROR)
store.build([*ENTRIES, *UNLISTED])
for requirements in (store.CLIENTS, store.REFERENCE):
    store.environment(requirements)
asyncio.run(main())

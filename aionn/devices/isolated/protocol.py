"""What the parent tells the child beside its requests."""

import enum
import struct

NOTE = struct.Struct("<BQQ")
"""A `Note` and two numbers. Notes have a socket of their own to overtake requests."""


class Note(enum.IntEnum):
    OPEN = 0  # A channel's number. Its socket comes with the note.
    CANCEL = 1  # A channel's number, and the ticket of a request.
    FREE = 2  # The handle of a program or a tensor.
    QUIT = 3
    PING = 4  # The child answers with a byte on its lifeline.

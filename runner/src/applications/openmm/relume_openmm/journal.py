"""What a script has asked of its simulations, and what they answered."""

from __future__ import annotations

import io
import pickle
import zlib

from relume_hooks.wrapping import Foreign

# Each save holds the whole journal, and so does the job's memory.
MOST_BYTES = 256 << 20
COMPRESSED_FROM_BYTES = 4096


class Journal:
    """It is replayed from its start to its end, and then added to."""

    def __init__(self, recorded: bytes = b"") -> None:
        self.stream = io.BytesIO(recorded)
        self.recorded_bytes = len(recorded)

    def is_replaying(self) -> bool:
        return self.stream.tell() < self.recorded_bytes

    def is_full(self) -> bool:
        return self.stream.tell() > MOST_BYTES

    def add(self, request: str, answer: object = None) -> None:
        packed = pickle.dumps(answer)
        is_compressed = len(packed) >= COMPRESSED_FROM_BYTES
        if is_compressed:
            packed = zlib.compress(packed, 1)
        pickle.dump((request, is_compressed, packed), self.stream)

    def next_request(self) -> str:
        at = self.stream.tell()
        request: str = pickle.load(self.stream)[0]
        self.stream.seek(at)
        return request

    def take_answer(self) -> Foreign:
        _, is_compressed, packed = pickle.load(self.stream)
        return pickle.loads(zlib.decompress(packed) if is_compressed else packed)

    def end_replay(self) -> None:
        """Drops what has not been replayed."""
        self.recorded_bytes = self.stream.truncate()

    def to_bytes(self) -> bytes:
        return self.stream.getvalue()

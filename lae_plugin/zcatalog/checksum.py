"""DATASUM and CHECKSUM (FITS standard 4.0, Appendix J), accumulated while a table is streamed.

astropy and cfitsio compute them only from a whole HDU, which would read a catalog of 25 GB once more.
"""

import numpy as np
from astropy.io import fits

MODULUS = 2**32 - 1  # a ones' complement sum of 32-bit words is a sum modulo this
PUNCTUATION = frozenset(b":;<=>?@[\\]^_`")  # not allowed in CHECKSUM


class DataSum:
    """The ones' complement sum of the big-endian words of a byte stream."""

    def __init__(self) -> None:
        self.total = self.size = 0

    def update(self, content: bytes | memoryview) -> None:
        """Append less than 16 GB, of any length."""
        view = np.frombuffer(content, "u1")
        words, tail = view[: len(view) // 4 * 4].view(">u4"), view[len(view) // 4 * 4 :].tobytes()
        total = int(words.sum(dtype="u8")) + int.from_bytes(tail.ljust(4, b"\0"))
        self.total += total << 8 * (-self.size % 4)  # an offset within a word rotates the sum
        self.size += len(view)

    @property
    def value(self) -> int:
        return self.total and (self.total % MODULUS or MODULUS)


def serialize_header(header: fits.Header, data_sum: DataSum) -> bytes:
    """The bytes of `header` with DATASUM and CHECKSUM. Their length does not depend on `data_sum`."""
    header = header.copy()
    header["CHECKSUM"] = "0" * 16, "HDU checksum"
    header["DATASUM"] = str(data_sum.value), "data unit checksum"
    (hdu_sum := DataSum()).update(header.tostring().encode())
    hdu_sum.total += data_sum.value
    header["CHECKSUM"] = _encode_checksum(MODULUS - hdu_sum.value)
    return header.tostring().encode()


def _encode_checksum(value: int) -> str:
    """Spread each byte of `value` over four alphanumeric characters, whose sum above "0" is that byte."""
    characters = bytearray(16)
    for index, byte in enumerate(value.to_bytes(4)):
        codes = [ord("0") + byte // 4] * 4
        codes[0] += byte % 4
        for first in 0, 2:
            while PUNCTUATION & {codes[first], codes[first + 1]}:
                codes[first] += 1
                codes[first + 1] -= 1
        characters[index::4] = bytes(codes)
    return (characters[-1:] + characters[:-1]).decode()  # the value starts at the last byte of a word
